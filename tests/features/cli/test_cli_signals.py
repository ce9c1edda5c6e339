import signal

import pytest


def test_sighup_drains_even_if_it_comes_twice(spawn, unibus, write, folder):
    write(
        "app.py",
        """
        import asyncio, os, signal
        from unibus import Bus

        signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests may run under nohup.
        bus = Bus()

        @bus.subscribe("t", group="g")
        async def handler(_):
            print("began", flush=True)
            while not os.path.exists("go"):
                await asyncio.sleep(0.01)
            print("finished", flush=True)
        """,
    )
    worker = spawn("run", "app")
    worker.says("Running on")
    unibus("publish", "t", "1")
    worker.says("began")
    worker.send_signal(signal.SIGHUP)
    worker.says("Stopping")
    worker.send_signal(signal.SIGHUP)
    (folder / "go").touch()
    assert (worker.wait(60), worker.out) == (0, "began\nfinished\n")


@pytest.mark.parametrize("ending", ["sys.exit(78)", "os.kill(os.getpid(), 9)"])
def test_a_first_worker_that_cannot_start_ends_the_command(spawn, write, ending):
    write("app.py", f"import os, sys; {ending}")
    supervisor = spawn("run", "app", "--workers", 2)
    assert supervisor.wait(60) == 1 and "before it had started" in supervisor.err
