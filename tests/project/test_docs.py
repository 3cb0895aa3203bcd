"""The code in the README, the docs and the docstrings runs, and what the docs quote is real."""

import ast
import doctest
import inspect
import itertools
import re
import subprocess
import sys
import types
import typing

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import linen as nn, nnx

import jhooks
from tests.nets import REMOVABLE_TOOLS, ROOT, close

FILES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
PAGES = {file.relative_to(ROOT).as_posix(): file.read_text() for file in FILES}

NNX_MODELS = "docs/guides/model.md"
MAXTEXT = "docs/guides/maxtext.md"
NEEDS = {
    "docs/tutorial.md": ["huggingface_hub", "matplotlib", "tokenizers"],
    "docs/guides/huggingface.md": ["transformers"],
    "docs/guides/porting.md": ["torch"],
}
# What the guides tell a user of NNX to write, besides another first block.
IN_NNX = {
    r"nn\.Dense(?!\()": "nnx.Linear",
    r', variables=\{"params": params\}': "",
    r'result\.variables\["params"\]': "nnx.to_pure_dict(nnx.state(model))",
}


class Block(typing.NamedTuple):
    heading: str
    code: str
    shown: str  # The block of text right after the code, which is what it prints.


def blocks(page):
    """Each block of Python on a page."""
    found = []
    for section in PAGES[page].split("\n## "):
        heading = section.splitlines()[0]
        pairs = re.findall(r"```python\n(.*?)```\n(?:\n```text\n(.*?)```)?", section, re.DOTALL)
        found += [Block(heading, code, shown) for code, shown in pairs]
    return found


def anchor_of(heading):
    """The anchor that GitHub gives to a heading."""
    return re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-")


def nnx_model(page):
    """The first block that a guide offers to users of NNX, or None."""
    for block in blocks(NNX_MODELS):
        if f"(model.md#{anchor_of(block.heading)})" in PAGES[page]:
            return block
    return None


def blocks_in_nnx(page):
    yield nnx_model(page)
    for heading, code, shown in blocks(page)[1:]:
        for pattern, replacement in IN_NNX.items():
            code = re.sub(pattern, replacement, code)
        yield Block(heading, code, shown)


def needs_tools_of(code):
    """The mark that names the removable tools which `code` calls."""
    return pytest.mark.needs(*[tool for tool in REMOVABLE_TOOLS if f"jhooks.{tool}(" in code])


def runs():
    """Each page that has code, as it is written. A guide in Linen also runs in NNX."""
    for page in PAGES:
        marks = [needs_tools_of(block.code) for block in blocks(page)]
        if page in NEEDS or page.startswith("docs/guides/"):
            marks.append(pytest.mark.full)
        if blocks(page) and page not in (NNX_MODELS, MAXTEXT):
            yield pytest.param(page, "as written", marks=marks)
        if nnx_model(page):
            yield pytest.param(page, "in nnx", marks=marks)


@pytest.mark.all_cases
@pytest.mark.parametrize("page, version", list(runs()))
def test_a_pages_code_runs_and_prints_what_it_shows(page, version, optional, capsys):
    for package in NEEDS.get(page, []):
        optional(package)
    to_run = list(blocks_in_nnx(page)) if version == "in nnx" else blocks(page)
    checks = CHECKS[page]
    assert checks.keys() <= {block.heading for block in to_run}

    names = {"__name__": "page"}
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    for heading, section in itertools.groupby(to_run, lambda block: block.heading):
        for block in section:
            assert block is to_run[0] or "assert" in block.code or block.shown or heading in checks
            exec(compile(block.code, page, "exec"), names)
            printed = capsys.readouterr().out
            assert doctest.OutputChecker().check_output(block.shown, printed, flags), printed
        if check := checks.get(heading):
            check(*[names[name] for name in inspect.signature(check).parameters])
    assert jhooks.list_hooks() == []


@pytest.mark.needs("watch")
def test_the_maxtext_script_runs_on_a_stand_in(monkeypatch, capsys):
    """MaxText itself is too slow to install. `maxtext_check.py` watches the real one."""

    class Layer(nnx.Module):
        def __init__(self):
            self.w = nnx.Param(jnp.full(2, 2.0))

        def __call__(self, x):
            return self.w * x, None

    class Decoder(nnx.Module):
        def __init__(self):
            self.layers = Layer()

        def __call__(self, x):
            return jax.lax.scan(lambda x, layer: layer(x), x, self.layers)[0]

    class Model(nnx.Module):
        def __init__(self):
            self.decoder = Decoder()

        def __call__(self, x):
            return self.decoder(x) @ jnp.array([1.0, -1.0])

    train = types.SimpleNamespace(main=lambda argv: jax.jit(jax.grad(Model()))(jnp.ones(2)))
    stand_in = types.SimpleNamespace(LlamaDecoderLayer=Layer, train=train)
    monkeypatch.setitem(sys.modules, "maxtext.models.llama2", stand_in)
    monkeypatch.setitem(sys.modules, "maxtext.trainers.pre_train", stand_in)
    (block,) = blocks(MAXTEXT)
    exec(block.code, {})
    assert capsys.readouterr().out == "0 2.0\n"


@pytest.mark.full
def test_the_fixture_of_the_debugging_guide_cleans_up_after_a_failed_test(tmp_path):
    tests = """
import jhooks

def test_fails_with_a_hook():
    jhooks.register_value_hook("x", lambda x: -x)
    assert jhooks.point(1, "x") == 1

def test_has_no_hook():
    assert jhooks.point(1, "x") == 1
"""
    (tmp_path / "conftest.py").write_text(blocks("docs/guides/debugging.md")[-1].code)
    (tmp_path / "test_two.py").write_text(tests)
    command = [sys.executable, "-m", "pytest", "-q", tmp_path]
    report = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    assert "1 failed, 1 passed" in report and "assert -1 == 1" in report, report


def test_no_block_of_code_escapes_by_its_label():
    for text in PAGES.values():
        labels = re.findall(r"^ *```(.*)", text, re.MULTILINE)[::2]
        assert set(labels) <= {"python", "text", "sh", "{eval-rst}"}


def names_with_examples():
    for name in jhooks.__all__:
        docstring = getattr(jhooks, name).__doc__
        if ">>>" in docstring:
            yield pytest.param(name, marks=needs_tools_of(docstring))


@pytest.mark.all_cases
@pytest.mark.parametrize("name", list(names_with_examples()))
def test_a_docstrings_example_runs(name):
    names = {"jax": jax, "jnp": jnp, "nn": nn, "nnx": nnx, "optax": optax, "jhooks": jhooks}
    for test in doctest.DocTestFinder().find(getattr(jhooks, name), name, False, globs=names):
        assert doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test).failed == 0


def anchors(file):
    prose = re.sub(r"```.*?```", "", file.read_text(), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return [anchor_of(heading) for heading in headings]


@pytest.mark.all_cases
@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page]):
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_index_lists_every_page():
    listed = {f"docs/{file}" for file in re.findall(r"\]\((.*?)\)", PAGES["docs/index.md"])}
    assert listed == PAGES.keys() - {"README.md", "docs/index.md"}


@pytest.mark.needs(*REMOVABLE_TOOLS)
def test_the_reference_has_every_public_name_and_member():
    directive = r"^\.\. auto\w+:: jhooks\.(\w+).*\n((?: +:.*\n)*)"
    options = dict(re.findall(directive, PAGES["docs/reference/api.md"], re.MULTILINE))
    assert sorted(options) == sorted(jhooks.__all__)

    for name in jhooks.__all__:
        cls = getattr(jhooks, name)
        if not inspect.isclass(cls):
            continue
        described = re.findall(r"^    (\w+):", inspect.getdoc(cls), re.MULTILINE)
        members = {*vars(cls), *inspect.get_annotations(cls)} - {*described}
        for member in members:
            if not member.startswith("_"):
                # Autodoc leaves out a member that has no docstring.
                assert ":members:" in options[name] and getattr(cls, member).__doc__


@pytest.mark.needs(*REMOVABLE_TOOLS)
def test_the_messages_that_troubleshooting_quotes_are_real():
    sources = [ast.parse(file.read_text()) for file in ROOT.glob("jhooks/**/*.py")]
    nodes = [node for source in sources for node in ast.walk(source)]
    strings = "\n".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))

    quotes = re.findall(r"“(.*?)”", PAGES["docs/troubleshooting.md"], re.DOTALL)
    pieces = [" ".join(piece.split()) for quote in quotes for piece in quote.split("…")]
    assert len(pieces) > 20
    assert [piece for piece in pieces if piece not in strings] == []


# The guides read as a user's code, so most of their results are checked here. A check runs after
# the section that it names, and its arguments are the page's variables of the same names.
CHECKS = {page: {} for page in PAGES}


def after(page, heading):
    def add(check):
        CHECKS[f"docs/{page}.md"][heading] = check
        return check

    return add


def dense(params, layer, x):
    return x @ params[layer]["kernel"] + params[layer]["bias"]


def by_hand(params, x, inputs=lambda layer, x: x, **edits):
    """The guides' small model, without Flax or hooks. `edits` change the outputs of its layers."""

    def call(layer, x):
        out = dense(params, layer, inputs(layer, x))
        return edits[layer](out) if layer in edits else out

    x = jnp.tanh(call("body", x))
    x = x + call("block1", x)
    x = x + call("block2", x)
    return call("head", x)


def loss_by_hand(params, x, **edits):
    return (by_hand(params, x, **edits) ** 2).sum()


def block1_by_hand(params, x):
    return dense(params, "block1", jnp.tanh(dense(params, "body", x)))


def with_body(params, kernel):
    return params | {"body": params["body"] | {"kernel": kernel}}


grads_by_hand = jax.grad(loss_by_hand)


@after("tutorial", "Read it")
def attention_has_the_shape_that_the_reading_guide_gives(predict, model, days):
    _, got = jhooks.capture(predict, model, at="h.attn:softmax")(model, days)
    assert got["output"]["h.attn:softmax"].shape == (6, 1, 1, 12, 8, 8)


@after("guides/finding", "Select some")
def a_capture_counts_calls_within_its_function(forward, model, params, x):
    def twice(params, x):
        return forward(params, x) - forward(params, -x)

    _, got = jhooks.capture(twice, model, at="head#1")(params, x)
    close(got["output"]["head#1"], by_hand(params, -x))


@after("guides/finding", "Find the residual stream")
def the_second_block_is_left_out(y, params, x):
    close(y, by_hand(params, x, block2=jnp.zeros_like))


@after("guides/reading", "Gradients")
def the_gradient_is_that_of_a_square(got, params, x):
    close(got["grad_output"]["head"], 2 * by_hand(params, x))


@after("guides/reading", "Statistics for a logger")
def the_mean_is_the_outputs(mean, params, x):
    close(mean, by_hand(params, x).mean())


@after("guides/reading", "Features, and stopping early")
def only_the_first_layer_runs(features, params, x):
    def flops(fn):
        return fn.lower(params, x).compile().cost_analysis()["flops"]

    body = jax.jit(lambda params, x: dense(params, "body", x))
    close(features(params, x), body(params, x))
    assert flops(features) == flops(body)


@after("guides/reading", "Attention weights")
def the_weights_are_the_softmax_of_the_scores(got, attention, tokens):
    query, key = attention.query(tokens), attention.key(tokens)
    want = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", query, key) / 2**0.5)
    close(got["output"][":softmax"][0], want)

    variables = {"params": nnx.to_pure_dict(nnx.state(attention))}
    _, got = jhooks.capture(nn.MultiHeadAttention(4).apply, at=":softmax")(variables, tokens)
    close(got["output"][":softmax"], want)

    with_dropout = nnx.clone(attention)
    with_dropout.dropout_rate, with_dropout.deterministic = 0.1, True
    _, got = jhooks.capture(with_dropout, at=":softmax")(tokens)
    close(got["output"][":softmax"], want)

    # With two heads for each key, the axis of the heads counts the keys.
    grouped = nnx.Sequential(lambda x: jax.nn.dot_product_attention(x, key[:, :, :2], x[:, :, :2]))
    _, got = jhooks.capture(grouped, at=":softmax")(query)
    assert got["output"][":softmax"].shape == (2, 2, 2, 5, 5)


@after("guides/reading", "Attribution patching")
def the_estimate_is_near_the_effect_of_patching(estimate, there, params, x):
    first = loss_by_hand(params, x, block1=lambda out: there["output"]["block1"])
    second = loss_by_hand(params, x, block2=lambda out: there["output"]["block2"])
    exact = jnp.array([first, second]) - loss_by_hand(params, x)
    assert jnp.linalg.norm(estimate - exact) < 0.1 * jnp.linalg.norm(exact)


@after("guides/reading", "Per-example gradient norms")
def the_norms_are_those_of_each_examples_gradient(per_example, params, x):
    grads = jax.vmap(grads_by_hand, (None, 0))(params, x)
    close(per_example, jnp.linalg.norm(grads["body"]["kernel"], axis=(1, 2)))


@after("guides/changing", "Ablate a unit")
def the_unit_is_zero(y, params, x):
    close(y, by_hand(params, x, body=lambda out: out.at[:, 2].set(0)))


@after("guides/changing", "Try one edit at many sites")
def the_sweep_has_that_ablation(results, y):
    close(results["body"][2], y)


@after("guides/changing", "Change a hook without a compile")
def each_strength_is_added(weak, strong, steered, slope, params, x):
    y = by_hand(params, x)
    close([weak, strong], [y + 1, y + 4])
    close([steered(4.0, params, x), slope], [y.mean() + 4, 1])


@after("guides/changing", "Read at one site and steer at another")
def values_and_gradients_take_the_shortcut(with_shortcut, params, x):
    def want(params):
        return by_hand(params, x, block2=lambda out: out + dense(params, "body", x)).sum()

    got = jax.value_and_grad(lambda params: with_shortcut(params, x).sum())(params)
    close(got, jax.value_and_grad(want)(params))


@after("guides/changing", "Patch one path")
def only_the_second_block_reads_the_other_output(y, params, x):
    patched = jnp.tanh(dense(params, "body", x)) + block1_by_hand(params, -x)
    close(y, by_hand(params, x, block2=lambda out: dense(params, "block2", patched)))


@after("guides/changing", "Splice in a sparse autoencoder")
def only_the_edited_feature_is_lost(unchanged, y, encoder, decoder, params, x):
    close(unchanged, by_hand(params, x))
    feature = jax.nn.relu(block1_by_hand(params, x) @ encoder[:, 3])
    assert feature.any()
    close(y, by_hand(params, x, block1=lambda out: out - jnp.outer(feature, decoder[3])))


@after("guides/changing", "Skip a layer")
def the_first_block_is_left_out(y, params, x):
    close(y, by_hand(params, x, block1=jnp.zeros_like))


@after("guides/changing", "Prune by magnitude")
def pruned_weights_get_no_gradient(grads, mask, params, x):
    want = grads_by_hand(with_body(params, mask * params["body"]["kernel"]), x)
    close(grads["body"]["kernel"], mask * want["body"]["kernel"])


@after("guides/changing", "Run chosen layers in bfloat16")
def the_product_is_rounded(got, params, x):
    want = jnp.bfloat16(x) @ jnp.bfloat16(params["body"]["kernel"])
    assert (got["output"]["body"] == want).all()


@after("guides/eager", "Look at gradients")
def the_norm_is_that_of_a_squares_gradient(norms, params, x):
    close(norms["head"], jnp.linalg.norm(2 * by_hand(params, x)))


@after("guides/remembering", "Quantise to int8 with those ranges")
def each_input_is_rounded_within_its_range(y, calibration, params, x):
    def rounded(layer, x):
        step = calibration.state[layer] / 127
        return jnp.round(x / step).clip(-127, 127) * step

    close(y, by_hand(params, x, inputs=rounded))


@after("guides/remembering", "Input covariances, for GPTQ and K-FAC")
def the_covariance_is_of_all_batches(handle, batches):
    rows = batches.reshape(-1, 3)
    close(handle.state["body"], rows.T @ rows)


@after("guides/remembering", "Save the state, and resume")
def the_covariance_goes_on_from_the_saved_one(handle, batches, x):
    rows = jnp.vstack([*batches, x])
    close(handle.state["body"], rows.T @ rows)


@after("guides/remembering", "Count saturated units")
def the_counts_are_of_each_unit(handle, params, x):
    saturated = abs(jnp.tanh(dense(params, "body", x))) > 0.9
    assert saturated.any()
    close(handle.state[":tanh"], saturated.sum(0))


@after("guides/remembering", "Top examples")
def the_examples_are_those_of_a_full_sort(handle, params, batches):
    outputs = dense(params, "body", batches.reshape(-1, 3))
    close(handle.state["body"]["examples"], jnp.argsort(-outputs.T)[:, :3])


@after("guides/remembering", "Scale weights by their history, as for fp8")
def the_history_starts_with_the_largest_weight(handle, params):
    assert handle.state["body.kernel"][0] == abs(params["body"]["kernel"]).max()


@after("guides/remembering", "Clip by a moving norm")
def the_spike_is_twice_the_usual_gradient(spike, params, x):
    close(spike["body"]["kernel"], 2 * grads_by_hand(params, x)["body"]["kernel"], 1e-4)


@after("guides/remembering", "Add a loss to someone else's step")
def the_gradient_is_that_of_both_losses(handle, grads, penalty, params, x):
    def extra(params):
        return penalty(dense(params, "body", x))

    close(handle.state["body"], extra(params))
    close(grads, jax.grad(lambda params: loss_by_hand(params, x) + extra(params))(params))


@after("guides/training", "Clip an activation's gradient")
def each_examples_gradient_is_clipped(grads, params, x):
    each = jax.vmap(grads_by_hand, (None, 0))(params, x)["body"]["bias"]
    close(grads["body"]["bias"], each.clip(-0.01, 0.01).sum(0))


@after("guides/training", "Reverse a gradient")
def only_the_layers_before_the_head_are_reversed(grads, params, x):
    plain = grads_by_hand(params, x)
    close(grads["body"]["kernel"], -plain["body"]["kernel"])
    close(grads["head"], plain["head"])


@after("guides/training", "Clip or freeze parameters")
def the_body_is_frozen_and_the_head_clipped(updates, grads):
    assert not updates["body"]["kernel"].any()
    close(updates["head"]["kernel"], -grads["head"]["kernel"].clip(-0.01, 0.01))


@after("guides/training", "Hook a student and not its teacher")
def an_ema_is_not_hooked(student, teacher, forward, model, params, x):
    @nnx.jit
    def step(student, teacher):
        average = optax.incremental_update(nnx.state(student), nnx.state(teacher), 0.5)
        nnx.update(teacher, average)
        return student(x), teacher(x)

    y = x @ student.kernel[...]
    student.kernel[...] *= 3
    with jhooks.register_forward_hook(student, lambda module, args, out: -out):
        close(step(student, teacher), (-3 * y, 2 * y))

    @jax.jit
    def with_one_module(params, ema):
        with jhooks.register_forward_hook(model, lambda module, args, out: -out):
            y = forward(params, x)
        return y, forward(ema, x)

    close(with_one_module(params, params), (-by_hand(params, x), by_hand(params, x)))


@after("guides/training", "Save memory")
def the_gradients_are_unchanged(grads, params, x):
    close(grads, grads_by_hand(params, x))


@after("guides/costs", "Keep less for the backward pass")
def eight_bits_change_the_gradients_a_little(grads, params, batch):
    errors = jax.tree.map(
        lambda got, want: jnp.linalg.norm(got - want) / jnp.linalg.norm(want),
        grads,
        grads_by_hand(params, batch),
    )
    assert 1e-4 < max(jax.tree.leaves(errors)) < 1e-2


@after("guides/costs", "Offload to the host")
def offloading_changes_no_gradient(grads, params, batch):
    close(grads, grads_by_hand(params, batch), 1e-4)


@after("guides/training", "LoRA")
def the_factors_get_the_gradients_of_a_merged_weight(grads, down, up, params, x):
    def merged(down, up):
        return loss_by_hand(with_body(params, params["body"]["kernel"] + down @ up), x)

    close(grads, jax.grad(merged, (0, 1))(down, up))


@after("guides/training", "Weight normalisation")
def the_gain_gets_the_gradient_along_its_column(grads, gain, params, x):
    plain = grads_by_hand(params, x)["body"]["kernel"]
    close(grads, (plain * params["body"]["kernel"]).sum(0) / gain)


@after("guides/training", "Train a sparse autoencoder")
def the_autoencoder_gets_the_gradients_of_both_terms(grads, encoder, params, x):
    def want(encoder, decoder):
        features = jax.nn.relu(dense(params, "body", x) @ encoder)
        error = by_hand(params, x, body=lambda out: features @ decoder) - by_hand(params, x)
        return (error**2).sum() + 0.01 * features.sum()

    close(grads, jax.grad(want, (0, 1))(encoder, encoder.T / 16), 1e-4)


@after("guides/training", "Quantisation-aware training")
def the_gradient_passes_straight_through(grads, quantise, params, x):
    close(grads, grads_by_hand(with_body(params, quantise(params["body"]["kernel"])), quantise(x)))


@after("guides/training", "Stochastic depth")
def neither_block_is_dropped_or_one_or_both(stochastic_loss, params, x):
    keys = jax.random.split(jax.random.key(0), 64)
    losses = jax.jit(jax.vmap(stochastic_loss, (None, None, 0)))(params, x, keys)
    fates = itertools.product([jnp.zeros_like, lambda out: 2 * out], repeat=2)
    want = [loss_by_hand(params, x, block1=first, block2=second) for first, second in fates]
    close(jnp.unique(losses), jnp.sort(jnp.array(want)))


@after("guides/watching", "Record statistics")
def a_resumed_run_records_the_same_steps(model, train, params):
    with jhooks.watch(model, every=10, start=25) as run:
        train(params)
    assert run.steps.tolist() == [30, 40] and run.step == 50


@after("guides/watching", "Send the numbers to a logger")
def each_step_has_its_ratio(ratios, params, x):
    grad = grads_by_hand(params, x)["head"]["kernel"]
    assert list(ratios) == list(range(25))
    close(ratios[0], jnp.linalg.norm(grad) / jnp.linalg.norm(params["head"]["kernel"]))


@after("guides/watching", "Use your own statistics")
def the_norm_is_the_gradients(run, params, x):
    want = jnp.linalg.norm(grads_by_hand(params, x)["head"]["kernel"])
    close(run.history["param_grad/head.kernel/norm"][0], want)


@after("guides/watching", "Log an accumulated gradient")
def the_norm_is_that_of_the_whole_batch(norms, params, x):
    close(norms, [jnp.linalg.norm(grads_by_hand(params, x)["head"]["kernel"])])


@after("guides/debugging", "Catch it during a run")
def on_anomaly_lets_the_loop_go_on(step, model, params, x):
    found = []
    with jhooks.detect_anomaly(model, on_anomaly=found.append):
        step(params, x)
    assert [(finding.path, finding.phase) for finding in found] == [("block2", "forward")]


@after("guides/debugging", "Leave no hook behind in tests")
def the_fixture_is_run_by_a_test_of_its_own():
    pass


@after("guides/porting", "Load its weights")
def the_port_computes_what_the_original_does(forward, params, x, original, torch):
    close(forward(params, x), original(torch.tensor(x.tolist())).detach().numpy())


@after("guides/porting", "Find the first layer that differs")
def the_comparison_names_the_transposed_layer(comparison):
    assert not comparison and comparison.first == "block1"


@after("guides/huggingface", "Steer the prompt alone")
def a_hook_at_call_0_fires_on_every_token(gpt2, generate, tokens):
    seen = []

    def note(module, args):
        seen.append(jhooks.loop_index(default=-1))

    with jhooks.register_forward_pre_hook(gpt2.module, note, at="transformer.h.0#0", host=True):
        generate(gpt2.params, tokens)
        jhooks.flush()
        assert seen == [-1, 0, 1, 2]
        seen.clear()
        generate(gpt2.params, tokens[:, :1])
    assert seen == [0, 1, 2, 3]
