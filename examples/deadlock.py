"""Two agents acquire two locks in opposite orders, and then in the same order.

python examples/deadlock.py
"""

import time
from concurrent.futures import ThreadPoolExecutor

from agentwatch import Deadlock, bind, team, watch_loop, watch_tool

repo = team.Lock("repo")
database = team.Lock("database")


@watch_tool
def update_resource(resource_name):
    time.sleep(0.2)


def run_agent(name, first, second):
    try:
        with watch_loop(name), first:
            update_resource(first.name)
            with second:
                update_resource(second.name)
    except Deadlock as halt:
        print(f"  {name} was halted. {halt}")
    else:
        print(f"  {name} finished.")


@watch_loop
def run_release(coder_locks, migrator_locks):
    with ThreadPoolExecutor() as pool:
        jobs = [
            pool.submit(bind(run_agent), "coder", *coder_locks),
            pool.submit(bind(run_agent), "migrator", *migrator_locks),
        ]
    for job in jobs:
        job.result()


print("In opposite orders, each holds the lock that the other needs:")
run_release([repo, database], [database, repo])

print("The fix: every agent acquires the locks in the same order.")
run_release([database, repo], [database, repo])
