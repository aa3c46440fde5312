"""`write_dataset` takes rows of tokens as a source."""

import numpy as np
from support import write

from stoker import Dataset
from stoker.fields import NDArrayField
from stoker.tools.write_dataset import main as write_dataset


def test_rows_become_a_file(tmp_path):
    documents = [(tokens,) for tokens in np.split(np.arange(12, dtype=np.int32), [3, 10])]
    path = write(tmp_path / "documents.stoker", {"tokens": NDArrayField(np.int32, (None,))}, documents)
    assert write_dataset([f"TokenRows({str(path)!r}, 'tokens', 4)", tmp_path / "rows.stoker"]) == 0
    assert [row.tolist() for (row,) in Dataset(tmp_path / "rows.stoker")] == np.arange(12).reshape(3, 4).tolist()
