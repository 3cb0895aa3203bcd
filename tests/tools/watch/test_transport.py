"""How the numbers of a watch, or of `detect_anomaly`, reach the host."""

import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jhooks
from tests.nets import ONE, Net, chain, dense, mesh, run_python, warm
from tests.tools.watch.helpers import outputs, watch_a


@pytest.mark.full
def test_a_flush_returns_wherever_an_interrupt_has_come():
    script = """
        import sys
        import jax, jhooks
        from tests.nets import ONE, Net, chain, scale, warm

        def interrupt_at(count):
            def profile(frame, event, arg):
                nonlocal count
                if event in ("call", "c_return") and "steps" in frame.f_code.co_filename:
                    count -= 1
                    if count == 0:
                        raise KeyboardInterrupt
            sys.setprofile(profile)

        net = Net("linen", chain(a=scale()))
        step = warm(jax.grad(net), ONE)
        interrupted = 0
        with jhooks.watch(net.model) as run:
            step()
            for count in range(1, 400):
                try:
                    interrupt_at(count)
                    step(), jhooks.flush()
                except KeyboardInterrupt:
                    interrupted += 1
                sys.setprofile(None)
                jhooks.flush()
        assert 50 < interrupted < 399 and run.steps[-1] == run.step - 1, interrupted
    """
    run_python(script)


def test_a_step_compiled_ahead_of_time_lists_its_shardings_and_obeys_disable(net):
    x = jax.device_put(jnp.ones(4), jax.NamedSharding(mesh(), jax.P("d")))
    step = jax.jit(jax.grad(lambda x: (net(x) ** 2).sum()))
    before = step.lower(x).compile()
    with watch_a(net) as run:
        compiled = step.lower(x).compile()
        assert compiled.input_shardings == before.input_shardings
        compiled(x)
        run.disable()
        compiled(9 * x)
        run.enable()
        compiled(2 * x)
        with pytest.warns(jhooks.HookWarning, match="The watch is not part of this one"):
            before(x)
    compiled(x)
    assert outputs(run) == {0: 8, 1: 16}


TOOLS = pytest.mark.parametrize("tool", ["watch", "detect_anomaly"])


@TOOLS
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_a_step_that_offloads_lowers_with_no_callback(library, tool, platform):
    net = Net(library, chain(a=dense(0)))
    policy = jax.checkpoint_policies.offload_dot_with_no_batch_dims("device", "pinned_host")
    forward = jax.checkpoint(lambda params, x: jnp.sin(net.forward(params, x)), policy=policy)
    step = jax.jit(jax.grad(lambda *args: forward(*args).sum()))
    with getattr(jhooks, tool)(net.model):
        lowered = step.trace(net.params, jnp.ones((2, 3))).lower(lowering_platforms=(platform,))
    assert "pinned_host" in lowered.as_text() and "callback" not in lowered.as_text()


@TOOLS
@pytest.mark.full
def test_a_step_returns_before_it_has_run(net, tool):
    def slow(w):
        return net(jax.lax.fori_loop(0, 20, lambda _, w: w @ w, w)).sum()

    step = warm(jax.grad(slow), jnp.eye(500))
    with getattr(jhooks, tool)(net.model):
        step().block_until_ready()
        results = [step() for _ in range(10)]
        assert not results[-2].is_ready()


@TOOLS
def test_an_export_is_refused(net, tool):
    with pytest.raises(jhooks.HookError, match="exported function"):
        with getattr(jhooks, tool)(net.model):
            jax.export.export(jax.jit(jax.grad(net)))(ONE)


@pytest.mark.full
def test_a_second_process_finds_the_step_in_the_persistent_cache(library, tmp_path):
    script = """
        import sys, jax, jhooks
        from tests.nets import ONE, Net, chain, scale
        jax.config.update("jax_compilation_cache_dir", sys.argv[2])
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        net, events = Net(sys.argv[1], chain(a=scale(2.0))), []
        jhooks.detect_anomaly()
        jhooks.watch(at="a", log=lambda values, step: print(step, values["output/a/mean"]))
        jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
        jax.jit(jax.grad(net.forward))(net.params, ONE)
        print(sum(event.endswith("cache_hits") for event in events), file=sys.stderr)
    """
    for hits in "01":  # The record comes at exit, at the latest.
        done = run_python(script, library, str(tmp_path))
        assert (done.stdout.strip(), done.stderr.split()[-1]) == ("0 2.0", hits)


@pytest.mark.parametrize("ending", [SystemExit, KeyboardInterrupt])
@pytest.mark.parametrize("source", ["log", "finding", "host hook"])
def test_an_error_does_not_replace_an_exit(net, source, ending, caplog):
    step = warm(jax.grad(net), np.float32(np.nan))
    handle = {
        "log": lambda: watch_a(net, log=lambda values, step: 1 / 0),
        "finding": lambda: jhooks.detect_anomaly(net.model),
        "host hook": lambda: net.on("forward", lambda *_: 1 / 0, host=True),
    }[source]()
    with pytest.raises(ending), handle:
        step()
        raise ending
    logged = [x.exc_info[0] for x in caplog.records if x.exc_info and x.levelno == logging.ERROR]
    assert logged == [jhooks.HookError if source == "finding" else ZeroDivisionError]


def test_of_two_logs_that_fail_one_raises_and_the_other_is_logged(net, caplog):
    step = warm(jax.grad(net), ONE)
    watch_a(net, log=lambda values, step: 1 / 0)
    watch_a(net, log=lambda values, step: values["absent"])
    with pytest.raises((ZeroDivisionError, KeyError)) as raised:
        step()
        jhooks.flush()
    logged = [x.exc_info[0] for x in caplog.records if x.exc_info]
    assert {raised.type, *logged} == {ZeroDivisionError, KeyError}
