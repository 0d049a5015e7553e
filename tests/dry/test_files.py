"""A dry run leaves the user's files as they were, and no checkpoint of made-up data."""

import pytest

from tests.dry.running import dry_run

START = """
import pathlib, shutil
import torch.distributed.checkpoint as dcp
os.chdir(sys.argv[1])
state = {"large": torch.ones(2**25, device=device), "small": torch.ones(3, device=device)}
"""


def contents(folder):
    found = {}
    for path in folder.rglob("*"):
        is_small_file = path.is_file() and path.stat().st_size < 100
        found[str(path.relative_to(folder))] = is_small_file and path.read_bytes()
    return found


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "run/step-1").mkdir(parents=True)
    for name in ("model.pt", "run/step-1/model.pt", "run/step-1/state.json"):
        (tmp_path / name).write_text(f"the real {name}")
    (tmp_path / "latest").symlink_to("model.pt")
    return tmp_path


@pytest.mark.parametrize(
    "saving",
    [
        "torch.save(state, 'model.pt'); assert torch.load('model.pt', 'meta')['large'].numel() == 2**25",
        "torch.save(state, pathlib.Path('latest'))",
        "with open('model.pt', 'wb') as file: torch.save(state, file)",
        "torch.save(state, 'draft'); os.replace('draft', 'model.pt')",
        "os.rename('model.pt', 'model.old'); torch.save(state, 'model.pt')",
        "os.remove('model.pt'); os.unlink('latest'); os.truncate('run/step-1/state.json', 0)",
        "os.mkdir('draft'); torch.save(state, 'draft/model.pt'); open('draft/state.json', 'x').close()\n"
        "os.rename('draft', 'run/step-2'); shutil.rmtree('run/step-1')",
        "shutil.rmtree('run'); os.makedirs('run'); shutil.copy('model.pt', 'run/step-1/model.pt')",
        "torch.save({'loss': state['large'].sum()}, 'new.pt')",
        "os.close(os.open('model.pt', os.O_WRONLY | os.O_APPEND | os.O_TRUNC))",
        "import bz2, tarfile; bz2.open('model.pt', 'wb').close(); tarfile.open('model.pt', 'w').close()",
        "torch.jit.save(torch.jit.trace(nn.Linear(2, 2), torch.ones(2)), 'model.pt')",
        "with torch.package.PackageExporter('model.pt') as package: package.save_text('a', 'b', 'c')",
        "torch.save(state, 'new.pt'); os.remove('latest'); os.symlink('new.pt', 'latest')",
        "torch.save(state, 'new.pt'); os.symlink('new.pt', 'draft'); os.replace('draft', 'latest')",
        "torch.save(state, 'new.pt'); os.symlink('new.pt', 'newest')",
        "import io; torch.save({'loss': state['large'].sum()}, buffer := io.BytesIO())\n"
        "pathlib.Path('last.ckpt').write_bytes(buffer.getvalue())",
        "dcp.save(state, checkpoint_id='run/step-1'); dcp.load(state, checkpoint_id='run/step-1')",
    ],
)
def test_no_way_of_saving_changes_the_folder(folder, saving):
    before = contents(folder)
    ran = dry_run(START + saving, folder)
    assert not ran.findings, ran
    assert contents(folder) == before
    assert ran.answer.notes


def test_a_hard_link_in_a_new_folder_is_still_the_old_file(folder):
    saving = "os.mkdir('new'); os.link('model.pt', 'new/model.pt'); torch.save(state, 'new/model.pt')"
    assert not dry_run(START + saving, folder).findings
    assert (folder / "model.pt").read_text() == "the real model.pt"


def test_new_files_of_real_data_stay_and_logs_grow(folder):
    source = """
torch.save(torch.arange(3), "tokens.pt")
for text in ("first", "second"):
    pathlib.Path("result.txt").write_text(text)
with open("run/step-1/state.json", "a") as log:
    log.write(", and more")
"""
    ran = dry_run(START + source, folder)
    assert not ran.findings, ran
    assert (folder / "tokens.pt").exists()
    assert (folder / "result.txt").read_text() == "second"
    assert (folder / "run/step-1/state.json").read_text() == "the real run/step-1/state.json, and more"
