import signal

from headrace.cli.signals import stop_on_signal


def test_a_signal_inside_a_wait_for_it_does_not_deadlock():
    with stop_on_signal(None) as stop:
        with stop._cond:
            signal.raise_signal(signal.SIGTERM)
        assert stop.wait(60)
