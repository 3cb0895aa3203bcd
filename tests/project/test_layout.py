import pathlib

import jax

import jhooks
from jhooks._core import Hook, Kind, RemovableHandle, Selector, Site, Target, dispatch, run
from jhooks._core.registration import registry

PACKAGE = pathlib.Path(jhooks.__file__).parent


def test_every_public_name_is_exported_and_documented():
    public = {name for name in vars(jhooks) if not name.startswith("_")}
    assert public == set(jhooks.__all__)
    assert all(getattr(jhooks, name).__doc__ for name in public)
    assert (PACKAGE / "py.typed").exists()


def test_a_new_kind_of_site_needs_no_edit_of_the_core():
    kind = Kind("batch hook", ("batch",))

    @jax.jit
    def load(batch):
        registry.consult(is_call=True)
        for name in batch:
            for match in dispatch(Site(name, parent=Site("", "loader")), kind):
                batch[name] = run(match, batch[name])
        return batch

    batch = {"image": 1.0, "label": 1.0}
    target = Target("the loader", None, accepts=lambda subject: subject == "loader")
    assert load(batch) == batch
    with RemovableHandle(Hook(kind, lambda x: -x, target, Selector.parse("im*"))):
        assert load(batch) == {"image": -1, "label": 1}
        assert repr(jhooks.list_hooks()[0]).endswith("on the loader at 'im*': matched")
    assert load(batch) == batch
