"""A user's operation can declare how it moves pixels, and a user's decoder can follow an image."""

from dataclasses import replace

import numpy as np
import pytest
from support import picture, write
from support.targets import load_objects, objects, write_objects

from stoker import Loader, PipelineError, PipelineSpec
from stoker import transforms as T
from stoker.fields import BoxField, ImageField, KeypointField
from stoker.fields import decoders as D
from stoker.pipeline import AllocationQuery, Follower, Move, Operation


class Declaring(Operation):
    """A user's operation, in Python, from a function of one image and the move that describes that."""

    per_sample = with_context = True

    def __init__(self, function, move, size=(40, 40)):
        self.function, self.move, self.size = function, move, size

    def declare_state_and_memory(self, previous_state):
        shape = (*self.size, 3)
        return replace(previous_state, shape=shape, jit_mode=False), AllocationQuery(shape, np.uint8)

    def declare_geometry(self):
        return self.move()

    def generate_code(self):
        return lambda images, dst, context: np.stack(
            [self.function(image, context, n) for n, image in enumerate(images)]
        )


def maybe_transposing(draws, parameters):
    return (0.0, 1.0, 0.0, 1.0, 0.0, 0.0) if draws[2] < parameters[0] else (parameters[1], 0.0, 0.0, 0.0, 1.0, 0.0)


def test_a_users_operations_declare_their_geometry(tmp_path):
    def crop(image, context, n):
        return image[:, -context.integer(n, 1, -16, 1) :][:, :40]

    steps = [
        D.SimpleRGBImageDecoder(),
        Declaring(crop, lambda: Move.shift((40, 40), (0, 1), (-16, 1))),
        Declaring(lambda i, c, n: i[::-1] if c.uniform(n, 0) < 0.5 else i, lambda: Move.flip(0.5, vertical=True)),
        Declaring(
            lambda i, c, n: i.swapaxes(0, 1) if c.uniform(n, 2) < 0.5 else i,
            lambda: Move.matrix((40, 40), maybe_transposing, [0.5, 1]),
        ),
    ]
    samples = [objects(40, 56, seed, 1) for seed in range(12)]
    for sample in samples:
        sample["image"][..., 0] = sample["mask"]
    path = write_objects(tmp_path / "a.stoker", samples)
    for got in load_objects(path, steps):
        np.testing.assert_array_equal(got["mask"], got["image"][..., 0])
        np.testing.assert_array_equal(got["instances"][0], got["mask"])
        if got["mask"].any():
            rows, columns = np.nonzero(got["mask"])
            np.testing.assert_allclose(got["boxes"][0], [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
    pipelines = {"image": steps, "copy": PipelineSpec("image", D.FollowingImageDecoder("image"))}
    (batch,) = Loader(path, 12, pipelines=pipelines, as_dict=True)
    np.testing.assert_array_equal(batch["copy"], batch["image"])


@pytest.mark.parametrize(
    ("move", "message"),
    [
        (lambda: "flip", "returns a Move or None"),
        (lambda: Move.flip(1), r"gives the size \(40, 56\)"),
        (lambda: Move.shift((40, 40), (0, 0), (0, 1)), "low < high"),
        (lambda: Move.matrix((40, 40), lambda draws, parameters: (1.0, 2.0)), "returns six numbers"),
        (lambda: Move.matrix((40, 40), maybe_transposing, [0, 0]), "sample 0.*with an inverse"),
    ],
)
def test_a_wrong_declaration_is_refused(tmp_path, move, message):
    path = write_objects(tmp_path / "a.stoker", [objects(40, 56, 0, 3)])
    with pytest.raises(PipelineError, match=message):
        load_objects(path, [D.SimpleRGBImageDecoder(), Declaring(lambda i, c, n: i[:, :40], move)])


class FirstCorner(Follower):
    """A user's decoder, which gives where the top left corner of the first box went, and the image's two sizes."""

    def __init__(self, is_compiled):
        super().__init__("image")
        self.is_compiled = self.per_sample = is_compiled

    def declare_state_and_memory(self, previous_state):
        state = replace(previous_state, shape=(6,), dtype=np.float64, jit_mode=self.is_compiled)
        return state, AllocationQuery(state.shape, state.dtype)

    def generate_code(self):
        read, replay = self.memory_read, self.replay

        def decode(indices, dst, metadata, storage_state, context):
            for i in range(len(indices)):
                stored = read(metadata[indices[i]]["data_ptr"], storage_state).view(np.float32)
                (a, b, c, d, e, f), stored_size, size = replay(i, storage_state, context)
                dst[i, 0], dst[i, 1] = a * stored[0] + b * stored[1] + c, d * stored[0] + e * stored[1] + f
                dst[i, 2], dst[i, 3] = stored_size
                dst[i, 4], dst[i, 5] = size
            return dst

        return decode


@pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=pytest.mark.integration)])
def test_a_users_decoder_follows_as_keypoints_do(tmp_path, is_compiled):
    fields = {"image": ImageField(), "boxes": BoxField(), "point": KeypointField(1)}
    path = write(
        tmp_path / "a.stoker", fields, [(picture(30 + n, 40), [[20, 15, 22, 18]], [[20, 15]]) for n in range(8)]
    )
    steps = [D.ShortestSideRGBImageDecoder((48, 64)), T.Resize((40, 50)), T.RandomApply([T.RandomAffine(40, shear=9)])]
    ((_, corners, points),) = Loader(path, 8, seed=0, pipelines={"image": steps, "boxes": [FirstCorner(is_compiled)]})
    np.testing.assert_allclose(corners[:, :2], points[:, 0, 0, :2], atol=1e-4)
    assert corners[:, 2:].tolist() == [[30 + n, 40, 40, 50] for n in range(8)]
    with pytest.raises(PipelineError, match="FirstCorner: it cannot follow 'image' past Mosaic"):
        Loader(path, 8, pipelines={"image": [*steps, T.Mosaic()], "boxes": [FirstCorner(is_compiled)], "point": None})
