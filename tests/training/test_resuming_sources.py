"""Each kind of source trains as the same images in a folder do, and resumes bit for bit."""

import io
import json
import shutil
import tarfile

import jobs
import numpy as np
import pyarrow as pa
import pytest
from PIL import Image
from pyarrow import parquet

SETTINGS = "model.num_classes=2", "model.dropout=0.1", "flow.coupling=ot"


def add(archive, name, data):
    member = tarfile.TarInfo(name)
    member.size = len(data)
    archive.addfile(member, io.BytesIO(data))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root, labels = tmp_path_factory.mktemp("sources"), [index // 5 for index in range(10)]
    files = [root / "folder" / str(label) / f"{index}.png" for index, label in enumerate(labels)]
    with tarfile.open(root / "all.tar", "w") as archive:
        for index, file in enumerate(files):
            file.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(np.random.default_rng(index).integers(0, 256, (6, 5, 3), np.uint8)).save(file)
            add(archive, f"{index}.png", file.read_bytes())
            add(archive, f"{index}.cls", str(labels[index]).encode())
    shutil.make_archive(root / "all", "zip", root / "folder")
    features = {"image": {"_type": "Image"}, "label": {"names": ["0", "1"], "_type": "ClassLabel"}}
    columns = {"image": [{"bytes": file.read_bytes(), "path": file.name} for file in files], "label": labels}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    parquet.write_table(pa.table(columns, metadata=metadata), root / "all.parquet")
    jobs.run(1, jobs.train_each, jobs.small(root / "unbroken", f"data.path={root / 'folder'}", *SETTINGS))
    return root


@pytest.mark.parametrize("source", ["all.zip", "all.tar", "all.parquet"])
def test_a_stopped_run_on_an_archive_equals_an_unbroken_one_on_the_folder(root, tmp_path, source):
    config = jobs.small(tmp_path / "run", f"data.path={root / source}", *SETTINGS)
    jobs.run(1, jobs.train_until, config, 3)
    jobs.run(1, jobs.train_each, config)
    jobs.assert_same_run(tmp_path / "run", root / "unbroken")
