"""A user's type checker accepts a hook of the right arity, and rejects any other."""

import pathlib
import re

import pytest

import jhooks

# Each call, with {} for the hook, and the arity that it wants.
CALLS = {
    "register_forward_pre_hook(model, {})": 2,
    "register_forward_pre_hook(model, {}, with_kwargs=True, at='a')": 3,
    "register_forward_hook(model, {}, always_call=True, host=True)": 3,
    "register_forward_hook(model, {}, with_kwargs=True)": 4,
    "register_full_backward_pre_hook(model, {})": 2,
    "register_full_backward_hook(model, {})": 3,
    "register_backward_hook(model, {})": 3,
    "register_module_forward_pre_hook({})": 2,
    "register_module_forward_pre_hook({}, with_kwargs=True)": 3,
    "register_module_forward_hook({}, prepend=True)": 3,
    "register_module_forward_hook({}, with_kwargs=True)": 4,
    "register_module_full_backward_pre_hook({})": 2,
    "register_module_full_backward_hook({})": 3,
    "register_module_backward_hook({})": 3,
    "register_module_parameter_registration_hook({})": 3,
    "register_module_buffer_registration_hook({})": 3,
    "register_module_module_registration_hook({})": 3,
    "register_state_dict_pre_hook(model, {})": 3,
    "register_state_dict_post_hook(model, {})": 4,
    "register_load_state_dict_pre_hook(model, {})": 8,
    "register_load_state_dict_post_hook(model, {})": 2,
    "register_hook('x', {})": 1,
    "register_value_hook('x', {})": 1,
    "register_forward_wrapper(model, {})": 4,
    "register_saved_tensors_hooks(model, {}, takes_1)": 1,
    "register_saved_tensors_hooks(model, takes_1, {})": 1,
    "register_parametrization(model, {}, at='w')": 1,
    "register_multi_grad_hook(['x'], {})": 1,
    "hook_grad(1.0, {})": 1,
    "register_param_grad_hook(model, {})": 1,
    "register_step_pre_hook(model, {})": 3,
    "register_step_post_hook(model, {})": 3,
    "register_optimizer_step_pre_hook({})": 3,
    "register_optimizer_step_post_hook({})": 3,
}
MAY_HAVE_STATE = (
    r"register_((module_)?(full_)?(forward|backward)(_pre)?_|value_|param_grad_)?hook\("
)
WITH_STATE = {
    f"{call[:-1].replace(', host=True', '')}, state=0.0)": arity + 1
    for call, arity in CALLS.items()
    if re.match(MAY_HAVE_STATE, call)
}


@pytest.mark.full
def test_mypy_rejects_a_hook_of_the_wrong_arity(optional, tmp_path, monkeypatch):
    optional("mypy")
    from mypy import api

    assert {name for name in jhooks.__all__ if "register" in name} <= {
        call.partition("(")[0] for call in CALLS
    }
    lines = ["from typing import Any", "import jhooks", "model: Any"]
    for n in range(10):
        lines += [f"def takes_{n}({', '.join(f'x{i}: Any' for i in range(n))}) -> None: ..."]
    for call, arity in CALLS.items():
        for n in (arity - 1, arity, arity + 1):
            lines += [f"jhooks.{call.format(f'takes_{n}')}" + "  # wrong" * (n != arity)]
    # A hook with state must also return a pair, with a state of the type that it takes.
    for n in range(1, 7):
        parameters = "".join(f"x{i}: Any, " for i in range(n - 1)) + "state: float"
        for name, returns in {
            "keeps": "tuple[None, float]",
            "drops": "float",
            "swaps": "tuple[None, str]",
        }.items():
            lines += [f"def {name}_{n}({parameters}) -> {returns}: raise NotImplementedError"]
    for call, n in WITH_STATE.items():
        lines += [f"jhooks.{call.format(f'keeps_{n}')}.state['path']"]
        for wrong in (f"keeps_{n - 1}", f"drops_{n}", f"swaps_{n}"):
            lines += [f"jhooks.{call.format(wrong)}  # wrong"]
    (tmp_path / "user.py").write_text("\n".join(lines))
    monkeypatch.setenv("MYPYPATH", str(pathlib.Path(jhooks.__file__).parents[1]))
    monkeypatch.chdir(tmp_path)
    # Without site packages it is quick: JAX and Flax become Any.
    options = [
        "--strict",
        "--no-site-packages",
        "--ignore-missing-imports",
        "--follow-imports=silent",
    ]
    report, _, _ = api.run([*options, "user.py"])
    rejected = {int(n) for n in re.findall(r"^user.py:(\d+): error", report, re.MULTILINE)}
    assert rejected == {n for n, line in enumerate(lines, 1) if line.endswith("# wrong")}, report
