"""Demo scenarios in which a scripted model calls real tools under real guards until the run fails."""

SCENARIOS = {
    "loop": "A model fixes one lint error by bringing back the other, again and again.",
    "rate-limit": "The provider starts to answer 429, and does so on every retry.",
    "hang": "A tool asks a question on a terminal that nobody is watching.",
    "overspend": "A model reads a whole build log, and then pays for it at every turn.",
    "unreadable": "A model reports in prose where the program needs JSON.",
    "kill": "The agent's process is killed in the middle of a tool call.",
}
