def test_memory_leak_warns_and_then_halts(python, stored):
    process = python("""
        import psutil
        from agentwatch import BudgetExceeded, guard, watch_loop, watch_tool

        allocations = []
        leak = watch_tool("leak")(lambda number: allocations.append(b"x" * 10_000_000) or number)
        try:
            with watch_loop("agent"), guard.memory(300):
                for number in range(100):
                    leak(number)
        except BudgetExceeded as halt:
            print(psutil.Process().memory_info().rss // 1_000_000)
    """)
    run = stored()
    assert 299 <= int(process.stdout) < 360
    assert [event.kind for event in run.events] == ["warning", "halt"]
    assert 210 <= run.events[0].details["used"] < 270
    assert run.end.peak_memory >= 299e6 and run.end.cpu_seconds > 0
