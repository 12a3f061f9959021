"""A writer and a reviewer exchange a draft indefinitely, until the reviewer has a round limit.

The models are scripted, so no key is needed.

    python examples/livelock.py
"""

import asyncio

from agentwatch import LoopDetected, team, watch_loop

LONG_DRAFT = "Our launch slips to May, because the audit found two faults."
SHORT_DRAFT = "Our launch slips to May."


@watch_loop(name="writer")
async def write_drafts(inbox, reviews):
    await reviews.put_async(LONG_DRAFT)
    while (verdict := await inbox.get_async()) != "Approved.":
        await reviews.put_async(SHORT_DRAFT if "shorter" in verdict else LONG_DRAFT)


@watch_loop(name="reviewer")
async def review_drafts(inbox, verdicts, max_rounds):
    round_count = 0
    while True:
        draft = await inbox.get_async()
        round_count += 1
        if round_count == max_rounds:
            await verdicts.put_async("Approved.")
            return draft
        await verdicts.put_async("Make it shorter." if draft == LONG_DRAFT else "Say why.")


@watch_loop
async def write_announcement(max_rounds=None):
    verdicts = team.Mailbox("writer")
    drafts = team.Mailbox("reviewer")
    _, draft = await asyncio.gather(
        write_drafts(verdicts, drafts), review_drafts(drafts, verdicts, max_rounds)
    )
    return draft


print("The reviewer asks for two things that the writer cannot do at once:")
try:
    asyncio.run(write_announcement())
except LoopDetected as halt:
    print(f"  Halted. {halt}")

print("The fix: the reviewer decides in the third round.")
print(f"  Approved: {asyncio.run(write_announcement(max_rounds=3))}")
