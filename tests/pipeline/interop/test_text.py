"""Functions of text in a pipeline, and drawing one of several captions."""

import pickle
import time
from collections import Counter

import numpy as np
import pytest
import torch
from support import write

from stoker import Loader, PipelineError, PipelineSpec, UsageError
from stoker.fields import IntField, JSONField, TextField
from stoker.fields.decoders import RandomCaptionDecoder, TextDecoder
from stoker.transforms import Convert, PythonTransform, RandomApply, ToDevice, ToTensor

TEXTS = ["", "a", "naïve café 猫", " two  spaces\n", "007", "a much longer line of text"] * 2


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    return write(tmp_path_factory.mktemp("text") / "texts.stoker", {"text": TextField()}, [(text,) for text in TEXTS])


@pytest.fixture(scope="module")
def captions(tmp_path_factory):
    samples = [([f"{n}:{k}" for k in range(4)], f"title {n}") for n in range(600)]
    path = tmp_path_factory.mktemp("text") / "captions.stoker"
    return write(path, {"captions": JSONField(), "title": TextField()}, samples)


def batches(path, *operations, batch_size=4, **options):
    return [batch for (batch,) in Loader(path, batch_size, seed=0, pipelines={"text": list(operations)}, **options)]


def codes(text, length=30):
    return [ord(letter) for letter in text.ljust(length, "\0")]


def tokenise(texts):
    longest = max(map(len, texts))
    return {"ids": [codes(text, longest) for text in texts], "lengths": np.array(list(map(len, texts))), "raw": texts}


def test_a_function_gets_each_string_as_it_was_written(texts):
    steps = PythonTransform(str.upper), PythonTransform(lambda text: f"<{text}>")
    assert [text for batch in batches(texts, *steps) for text in batch] == [f"<{text.upper()}>" for text in TEXTS]


@pytest.mark.parametrize("wrap", [list, np.array, torch.tensor])
def test_numbers_for_each_string_are_stacked_and_go_on_through_the_pipeline(texts, wrap):
    found = batches(texts, PythonTransform(lambda text: wrap(codes(text, 40))), Convert(np.int32), ToTensor())
    assert found[0].dtype == torch.int32
    assert torch.cat(found).tolist() == [codes(text, 40) for text in TEXTS]


def test_dicts_for_each_string_become_one_dict(texts):
    step = PythonTransform(lambda text: {"ids": codes(text, 40), "length": len(text), "raw": text})
    batch = batches(texts, step, ToTensor())[0]
    assert batch["ids"].shape == (4, 40) and batch["length"].tolist() == [0, 1, 12, 13] and batch["raw"] == TEXTS[:4]


def test_a_batched_function_may_pad_to_the_longest_text(texts):
    step = PythonTransform(lambda texts: tokenise(texts)["ids"], batched=True)
    found = batches(texts, step, Convert(np.int32), ToTensor(), batch_size=2)
    assert [tuple(batch.shape) for batch in found[:3]] == [(2, 1), (2, 13), (2, 26)]
    assert found[1][0].tolist() == codes(TEXTS[2], 13)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_dict_is_delivered_as_returned_or_moved_to_a_device(texts, device):
    step = PythonTransform(tokenise, batched=True)
    assert batches(texts, step)[0]["ids"] == tokenise(TEXTS[:4])["ids"]
    batch = batches(texts, step, ToDevice(device), ToTensor())[0]
    assert batch["ids"].tolist() == tokenise(TEXTS[:4])["ids"] and batch["raw"] == TEXTS[:4]
    assert {batch["ids"].device.type, batch["lengths"].device.type} == {device}


def test_draws_for_a_string_follow_the_seed_with_any_batch_size(texts):
    step = PythonTransform(lambda text, rng: [rng.random(), torch.rand(()).item()])
    first, second = (np.concatenate(batches(texts, step, batch_size=size)) for size in (3, 5))
    assert np.array_equal(first, second) and len(np.unique(first)) == 2 * len(TEXTS)


def test_outputs_that_share_a_stateful_tokeniser_never_overlap(texts):
    state = {}

    def with_length(length):
        def call(texts):
            state["length"] = length
            time.sleep(0.002)
            return np.zeros((len(texts), state["length"]))

        return PythonTransform(call, batched=True)

    pipelines = {"text": [with_length(3)], "long": PipelineSpec("text", transforms=[with_length(5)])}
    loader = Loader(texts, 1, batches_ahead=3, pipelines=pipelines)
    assert {(short.shape[1], long.shape[1]) for short, long in loader} == {(3, 5)}


def test_an_example_stands_in_for_made_up_text(texts):
    numbers = {text: number for number, text in enumerate(TEXTS[:6])}
    with pytest.raises(PipelineError, match=r"KeyError.*give it an `example`"):
        batches(texts, PythonTransform(numbers.__getitem__))
    assert np.concatenate(batches(texts, PythonTransform(numbers.__getitem__, example="a"))).tolist() == [*range(6)] * 2


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([PythonTransform(lambda text: codes(text, 0))], r"int64 \(6,\) for one text and int64 \(35,\).*Pad to a"),
        ([PythonTransform(lambda texts: [codes(t, 0) for t in texts], batched=True)], "differ in length. Pad them"),
        ([PythonTransform(lambda texts: texts[:1], batched=True)], "a result for each of 2 texts, not 1"),
        ([PythonTransform(lambda text: None)], "must return text, numbers or a dict"),
        ([PythonTransform(str.lower, input="pil")], "input='pil' does not apply"),
        ([PythonTransform(sorted, batched=True, example=["a"])], "one string"),
        ([PythonTransform(tokenise, batched=True), PythonTransform(len)], "gives a dict"),
        ([PythonTransform(len), PythonTransform(abs, batched=True)], "batched=True is for text.*ModuleWrapper"),
        ([PythonTransform(lambda texts: texts.pop() and texts, batched=True)], "each of 2 texts, not 1"),
        ([PythonTransform(lambda text: text if "cat" in text else None)], "'A cat.' for one text and None.*same type"),
        ([PythonTransform(lambda text: {text[0]: 1})], r"{'A': 1} for one text and {'T': 1}.*same keys"),
        ([PythonTransform(lambda text: 0 if "cat" in text else 0.5)], "float64 .. for another. Make it return"),
        ([Convert(np.int32)], "Convert: it needs an array or a tensor, but is given text"),
        ([PythonTransform(tokenise, batched=True), torch.nn.Identity()], "is given a dict.*input_ids alone"),
        ([RandomApply([PythonTransform(str.upper)], 0.5)], "Draw inside the function"),
        ([ToTensor()], "text cannot be a tensor"),
    ],
)
def test_mistakes_are_refused_when_the_loader_is_built(texts, steps, message):
    with pytest.raises(PipelineError, match=f"texts.stoker, field 'text'.*{message}"):
        Loader(texts, pipelines={"text": steps})


def test_a_function_can_change_only_some_texts(texts):
    (found,) = batches(
        texts, PythonTransform(lambda text, rng: text + "!" if rng.random() < 0.5 else text), batch_size=12
    )
    assert found != TEXTS == [text.removesuffix("!") for text in found] and not all("!" in text for text in found)


def test_a_filter_gets_each_sample_of_a_dict(texts):
    """The batch has as many samples as the dict has keys, which must not pass for the samples."""
    loader = Loader(texts, 3, pipelines={"text": [PythonTransform(tokenise, batched=True)]})
    assert loader.filter("text", lambda sample: sample["lengths"] == 3 or sample["raw"] == "a").indices.tolist() == [
        1,
        4,
        7,
        10,
    ]
    packed = PythonTransform(lambda texts: {"count": len(texts)}, batched=True)
    with pytest.raises(UsageError, match="one entry for each sample"):
        Loader(texts, 3, pipelines={"text": [packed]}).filter("text", bool)


def test_failures_on_real_text_say_where(texts):
    with pytest.raises(PipelineError, match="sample 0: IndexError"):
        batches(texts, PythonTransform(lambda text: text[0]))
    with pytest.raises(PipelineError, match=r"samples 0: it returned text, but int64 \(\) array when it was tried"):
        batches(texts, PythonTransform(lambda text: len(text) or "none"), batch_size=1)


def drawn(loader):
    return {index: text for batch in loader for text, index in zip(batch[0], batch[-1].tolist(), strict=True)}


def caption_loader(path, decoder, batch_size=64, **options):
    pipelines = {"captions": [decoder], "title": None}
    return Loader(path, batch_size, **{"seed": 1, "pipelines": pipelines, "with_indices": True, **options})


def test_captions_are_drawn_evenly_and_dropped_with_the_given_chance(captions):
    found = drawn(caption_loader(captions, RandomCaptionDecoder(0.2)))
    assert all(text.startswith(f"{index}:") for index, text in found.items() if text)
    counts = Counter(text[-1:] for text in found.values())
    assert set(counts) == {"", "0", "1", "2", "3"} and all(85 < count < 155 for count in counts.values())


def test_caption_draws_depend_on_the_seed_the_epoch_and_the_sample_alone(captions):
    decoder = RandomCaptionDecoder(0.2)
    loader = caption_loader(captions, decoder)
    copy, first, second = pickle.loads(pickle.dumps(loader)), drawn(loader), drawn(loader)
    ranks = [caption_loader(captions, decoder, 7, order="random", rank=rank, world_size=2) for rank in range(2)]
    assert first == drawn(copy) == drawn(ranks[0]) | drawn(ranks[1])
    assert second != first != drawn(caption_loader(captions, decoder, seed=2))
    undropped = drawn(caption_loader(captions, RandomCaptionDecoder()))
    assert all(undropped.values()) and all(text in ("", undropped[index]) for index, text in first.items())


def test_outputs_of_one_field_share_their_draws_unless_independent(captions):
    pipelines = {
        "captions": [RandomCaptionDecoder(0.5)],
        "title": [RandomCaptionDecoder(0.5)],
        "same": PipelineSpec("captions", RandomCaptionDecoder(0.5)),
        "other": PipelineSpec("captions", RandomCaptionDecoder(0.5, independent=True)),
    }
    first, titles, same, other = next(iter(Loader(captions, 100, seed=0, pipelines=pipelines)))
    assert first == same != other
    assert all(title in ("", f"title {n}") for n, title in enumerate(titles))
    assert list(map(bool, titles)) != list(map(bool, first))


def test_a_batch_of_dropped_captions_has_no_tokens_but_their_type(texts):
    for function in (tokenise, lambda texts: tokenise(texts)["ids"]):
        first = batches(texts, RandomCaptionDecoder(1.0), PythonTransform(function, batched=True), ToTensor())[0]
        ids = first["ids"] if function is tokenise else first
        assert (ids.dtype, ids.shape) == (torch.int64, (4, 0))


def test_a_tokeniser_on_json_is_told_of_the_caption_decoder(captions):
    with pytest.raises(PipelineError, match=r"start with RandomCaptionDecoder\(\)"):
        Loader(captions, pipelines={"captions": [PythonTransform(str.upper)]})
    Loader(captions, pipelines={"captions": [RandomCaptionDecoder(), PythonTransform(str.upper)]})


def test_odd_lists_of_captions(tmp_path):
    values = [[], None, "alone", ['["not", "a list"]'], [{"caption": "a dog"}]]
    path = write(tmp_path / "odd.stoker", {"text": JSONField()}, [(value,) for value in values])
    assert batches(path, RandomCaptionDecoder(), indices=range(4)) == [["", "", "alone", '["not", "a list"]']]
    with pytest.raises(PipelineError, match="sample 4: its JSON is not a list of strings"):
        batches(path, RandomCaptionDecoder(1))
    with pytest.raises(PipelineError, match="it decodes TextField, but the field is JSONField"):
        batches(path, TextDecoder())
    with pytest.raises(PipelineError, match="it decodes JSONField or TextField"):
        batches(write(tmp_path / "int.stoker", {"text": IntField()}, [(1,)]), RandomCaptionDecoder())
    with pytest.raises(ValueError, match="drop_probability must be from 0 to 1, not 10"):
        RandomCaptionDecoder(10)


@pytest.mark.integration
def test_a_hugging_face_tokeniser_is_one_line(texts):
    transformers = pytest.importorskip("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2", pad_token="<|endoftext|>")
    whole = PythonTransform(lambda texts: tokenizer(texts, padding=True, return_tensors="pt"), batched=True)
    each = PythonTransform(lambda text: tokenizer(text, padding="max_length", max_length=5, truncation=True))
    pipelines = {"text": [whole], "each": PipelineSpec("text", transforms=[each, ToDevice("cpu")])}
    found = list(Loader(texts, 3, pipelines=pipelines))
    for start, (padded, cut) in zip(range(0, len(TEXTS), 3), found, strict=True):
        own = TEXTS[start : start + 3]
        assert padded.input_ids.tolist() == tokenizer(own, padding=True).input_ids
        expected = tokenizer(own, padding="max_length", max_length=5, truncation=True)
        assert {name: value.tolist() for name, value in cut.items()} == dict(expected)
    with pytest.raises(PipelineError, match='padding="max_length", or pass batched=True'):
        batches(texts, PythonTransform(tokenizer))
