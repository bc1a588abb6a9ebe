HANDLES_IT = """
import os, signal
# Like a job, it runs in a session of its own, so a `timeout` around the tests is not its limit.
os.setsid()
if os.fork():
    os._exit(os.waitstatus_to_exitcode(os.wait()[1]))
def handler(number, frame):
    print(number, frame.f_code.co_name)
assert signal.signal(signal.SIGTERM, handler) is signal.SIG_DFL
assert signal.getsignal(signal.SIGTERM) is handler
assert signal.signal(signal.SIGTERM, handler) is handler
os.kill(os.getpid(), signal.SIGTERM)
"""


def test_a_handled_sigterm_is_reported_and_the_job_sees_only_its_own_handler(receiver):
    assert receiver.run("-c", HANDLES_IT) == "15 <module>\n"
    assert len(receiver.facts("sigterm")) == 1


def test_a_jobs_own_handler_gets_the_sighup_that_it_starts_with_blocked(receiver):
    program = (
        "import os, signal; signal.pthread_sigmask(signal.SIG_BLOCK, [1]);"
        "signal.signal(1, lambda *_: print('reloading')); os.kill(os.getpid(), 1)"
    )
    assert receiver.run("-c", program) == "reloading\n"
