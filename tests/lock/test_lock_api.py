"""Every released name is still there, and still takes the calls that it took. Additions are allowed."""

import ast
import builtins
import dataclasses
import enum
import inspect
import re
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
from lock_records import SEQUENCES, recorded
from support import write, write_images

import stoker
import stoker.ffcv_compat as ffcv
from stoker.fields import IntField, JSONField
from stoker.fields.decoders import IntDecoder
from stoker.pipeline import AllocationQuery, Operation, State

#: Besides exceptions, these are the base classes that the documentation promises.
PROMISED_BASES = {"Field", "ImageField", "NDArrayField", "Operation", "WeightedOrder"}
#: Attributes that the reference describes in prose and not in a list.
IN_PROSE = {
    "stoker.CorruptDatasetError": "path sample field",
    "stoker.LoaderStats": "batches samples first_batch elapsed waited stages operations",
}
FFCV_LOADER_ATTRIBUTES = "reader indices traversal_order first_traversal_order next_traversal_order generate_code"


class Source(str):
    """Text that a signature shows without quotes."""

    __repr__ = str.__str__


def signature_of(thing):
    """The parameters as Python source, without annotations and without the names of private modules."""
    parameters = []
    for parameter in inspect.signature(thing).parameters.values():
        default = parameter.default
        if isinstance(default, enum.Enum):
            default = Source(f"{type(default).__name__}.{default.name}")
        elif inspect.isclass(default) and default is not parameter.empty:
            default = Source(default.__name__)
        if parameter.name != "self":
            parameters.append(parameter.replace(annotation=parameter.empty, default=default))
    return str(inspect.Signature(parameters))


def parse(signature):
    """The names that can be given by position and by keyword, each name's default, and whether * and ** are there."""
    arguments = ast.parse(f"def f{signature}: pass").body[0].args
    by_position = [argument.arg for argument in arguments.posonlyargs + arguments.args]
    by_keyword = [argument.arg for argument in arguments.args + arguments.kwonlyargs]
    nodes = [None] * (len(by_position) - len(arguments.defaults)) + arguments.defaults + arguments.kw_defaults
    names = by_position + [argument.arg for argument in arguments.kwonlyargs]
    defaults = {name: node and ast.unparse(node) for name, node in zip(names, nodes, strict=True)}
    return by_position, by_keyword, defaults, bool(arguments.vararg), bool(arguments.kwarg)


def accepts_the_same_calls(released, current):
    old_positions, old_keywords, old_defaults, had_star, had_double_star = parse(released)
    positions, keywords, defaults, has_star, has_double_star = parse(current)
    return (
        positions[: len(old_positions)] == old_positions
        and set(old_keywords) <= set(keywords)
        and all(default in (None, defaults[name]) for name, default in old_defaults.items())
        and all(default is not None for name, default in defaults.items() if name not in old_defaults)
        and (not had_star or (has_star and positions == old_positions))
        and (not had_double_star or has_double_star)
    )


def find(path):
    module, _, name = path.rpartition(".")
    return getattr(import_module(module), name)


def bases_of(kind):
    """The names of a class's public base classes."""
    names = {base.__name__ for base in kind.__mro__[1:]}
    if issubclass(kind, BaseException):
        return sorted(name for name in names if hasattr(stoker, name) or hasattr(builtins, name))
    return sorted(names & PROMISED_BASES)


def describe(thing, members=()):
    if isinstance(thing, enum.EnumMeta):
        return {"enum": {member.name: member.value for member in thing}}
    if not inspect.isclass(thing):
        return {"signature": signature_of(thing)}
    record = {"bases": " ".join(bases_of(thing))}
    if not (inspect.isabstract(thing) or issubclass(thing, BaseException)):
        record["signature"] = signature_of(thing)
    methods = {name: getattr(thing, name) for name in members if inspect.isroutine(getattr(thing, name, None))}
    record["members"] = {name: signature_of(methods[name]) if name in methods else "attribute" for name in members}
    return {key: value for key, value in record.items() if value or key == "bases"}


def observe(folder):
    """The names that docs/api.md lists, and those of the modules that stand in for FFCV's."""
    records = {"names": {}, "ffcv modules": {}}
    for section in (Path(__file__).parents[2] / "docs" / "api.md").read_text().split("\n## ")[1:]:
        module, *entries = section.split("\n### ")
        for entry in entries:
            path = f"{module.strip()}.{entry.split()[0]}"
            heads = re.findall(r"(?m)^\*\*`\.\w+|^- `\.[^:]+", entry)
            members = re.findall(r"`\.(\w+)", " ".join(heads)) + IN_PROSE.get(path, "").split()
            records["names"][path] = describe(find(path), members)
    # Only the loader builds an EpochIterator, and FFCV's engine refuses every call, so their signatures may change.
    seen = [ffcv.loader.epoch_iterator.EpochIterator, *map(find, records["names"])]
    for module in sorted(name for name in sys.modules if name.split(".")[0] == "ffcv"):
        public = {name: thing for name, thing in vars(sys.modules[module]).items() if not name.startswith("_")}
        records["ffcv modules"][module] = " ".join(sorted(public))
        for name, thing in public.items():
            if (inspect.isclass(thing) or inspect.isfunction(thing)) and not any(thing is other for other in seen):
                seen.append(thing)
                if not (record := describe(thing)).get("signature", "").startswith("(*arguments"):
                    records["names"][f"{module}.{name}"] = record
    return records


@pytest.fixture(scope="module")
def instances(tmp_path_factory):
    """An object of each class that has attributes which only its instances show."""

    class Unchanged(Operation):
        def declare_state_and_memory(self, previous_state):
            return dataclasses.replace(previous_state, jit_mode=False), None

        def generate_code(self):
            return lambda batch, dst: batch

    operation = Unchanged()
    loader = stoker.Loader(SEQUENCES, pipelines={"tokens": None, "label": [IntDecoder(), operation]})
    list(loader)
    folder = tmp_path_factory.mktemp("api")
    writer = stoker.DatasetWriter(folder / "one.stoker", {"n": IntField()}, num_workers=1, progress=False)
    writer.from_iterable([(1,)])
    (folder / "cut.stoker").write_bytes(SEQUENCES.read_bytes()[:-100])
    with pytest.raises(stoker.CorruptDatasetError) as caught:
        stoker.Dataset(folder / "cut.stoker")
    state, query = State(True, "cpu", (1,), np.dtype("u1")), AllocationQuery((1,), np.dtype("u1"))
    return [operation, loader, loader.stats(), stoker.Dataset(SEQUENCES), writer, caught.value, state, query]


@pytest.mark.parametrize("path", recorded("api").get("names", ()))
def test_a_released_name_keeps_its_signature_members_and_bases(path, instances):
    record, thing = recorded("api")["names"][path], find(path)
    module, _, name = path.rpartition(".")
    if module.startswith("stoker"):
        assert name in import_module(module).__all__
    if "signature" in record:
        assert accepts_the_same_calls(record["signature"], signature_of(thing))
    if "bases" in record:
        assert set(record["bases"].split()) <= set(bases_of(thing))
    for member, value in record.get("enum", {}).items():
        assert thing[member].value == value
    for member, signature in record.get("members", {}).items():
        if signature == "attribute":
            assert any(hasattr(owner, member) for owner in [thing, *(x for x in instances if isinstance(x, thing))])
            assert not inspect.isfunction(getattr(thing, member, None)), f"{member} has become a method"
        else:
            assert accepts_the_same_calls(signature, signature_of(getattr(thing, member))), member


def test_the_modules_that_stand_in_for_ffcv_keep_their_names():
    modules = {path: names.split() for path, names in recorded("api")["ffcv modules"].items()}
    missing = [f"{path}.{name}" for path in modules for name in modules[path] if not hasattr(import_module(path), name)]
    assert not missing


def test_ffcvs_loader_keeps_its_attributes():
    loader = ffcv.Loader(SEQUENCES, 4, pipelines={"tokens": None})
    assert [name for name in FFCV_LOADER_ATTRIBUTES.split() if not hasattr(loader, name)] == []


def test_a_users_operation_inherits_the_same_switches_and_needs_no_further_methods():
    switches = ["per_sample", "with_context", "fills_dst", "is_decoder", "keeps_geometry"]
    assert [name for name in switches if getattr(Operation, name)] == []
    assert Operation.__abstractmethods__ <= {"declare_state_and_memory", "generate_code"}


def test_a_users_field_needs_no_further_methods():
    required = {"metadata_type", "from_binary", "to_binary", "encode", "get_decoder_class"}
    assert stoker.fields.Field.__abstractmethods__ <= required


def test_a_skipped_sample_is_described_by_the_same_attributes(tmp_path):
    writer = stoker.DatasetWriter(tmp_path / "a.stoker", {"n": IntField()}, num_workers=1, skip_bad=True)
    writer.from_iterable([(1,), (1.5,)], keys=["whole", "half"])
    (error,) = writer.skipped
    assert (error.index, error.key, error.field) == (1, "half", "n")
    assert "1.5" in str(error.cause)


@pytest.mark.parametrize("limit", ["IMAGE_PIXELS", "SCHEMA_BYTES", "SCHEMA_DEPTH", "FIELDS"])
def test_a_limit_follows_its_environment_variable(limit, tmp_path, monkeypatch):
    monkeypatch.setenv(f"STOKER_MAX_{limit}", "1")
    with pytest.raises(stoker.StokerError, match=f"STOKER_MAX_{limit}"):
        stoker.Dataset(write_images(tmp_path / "a.stoker", [np.zeros((4, 4, 3), np.uint8)]))[0]


@pytest.mark.parametrize("variable", ["STOKER_REMOTE_TIMEOUT", "STOKER_REMOTE_ATTEMPTS"])
def test_a_setting_for_urls_is_read_from_its_environment_variable(variable, tmp_path, monkeypatch):
    pytest.importorskip("fsspec")
    url = write(f"memory://lock/{variable}.stoker", {"value": JSONField()}, [(1,)])
    monkeypatch.setenv(variable, "many")
    with pytest.raises(stoker.UsageError, match=variable):
        stoker.Dataset(url, cache_dir=tmp_path)[0]


@pytest.mark.parametrize(
    ("current", "is_compatible"),
    [
        ("(a, b=1, *, c=2)", True),
        ("(a, b=1, d=0, *, e=0, c=2)", True),
        ("(a=0, b=1, c=2)", True),
        ("(a, d=0, b=1, *, c=2)", False),
        ("(a, b=3, *, c=2)", False),
        ("(a, b, *, c=2)", False),
        ("(a, *, b=1, c=2)", False),
        ("(a, /, b=1, *, c=2)", False),
        ("(a, b=1)", False),
        ("(a, b=1, *, c=2, d)", False),
        ("(x, b=1, *, c=2)", False),
    ],
)
def test_the_comparison_of_signatures_allows_only_additions(current, is_compatible):
    assert accepts_the_same_calls("(a, b=1, *, c=2)", current) == is_compatible
