"""The manual's sh, python and toml blocks, run in order from a wheel, outside the checkout.

Each line of an `output` block must be among what the block before it prints.
"""

import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.support import classifiers
from tests.support.isolation import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page):
    return re.findall(r"^```(sh|python|toml|output)\n(.*?)^```", page.read_text(), re.M | re.S)


def run(words, folder, env=None):
    done = subprocess.run(words, cwd=folder, env=env, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, f"{words[-1]}\n{done.stdout}\n{done.stderr}"
    return done.stdout


@pytest.fixture(scope="session")
def installed(tmp_path_factory):
    """The environment of a user who has installed a wheel, itself built from the sdist."""
    work = tmp_path_factory.mktemp("wheel")
    unwanted = shutil.ignore_patterns(".*", "*.egg-info", "build", "dist", "__pycache__", "*.so")
    shutil.copytree(ROOT, work / "source", symlinks=True, ignore=unwanted)
    run([sys.executable, "-m", "build", "--no-isolation", "--outdir", work, "source"], work)
    shutil.rmtree(work / "source")
    wheel, site = next(work.glob("*.whl")), work / "site"
    run(
        [
            sys.executable,
            "-m",
            "pip",
            "install",
            "--no-deps",
            "--no-index",
            "--target",
            site,
            wheel,
        ],
        work,
    )
    return site


def with_a_classifier(cache):
    """The Hub's cache, with a toy in place of the published classifier that the README names."""
    cache.mkdir()
    for model in (ROOT / ".hub_cache").glob("models--*"):
        (cache / model.name).symlink_to(model)
    root, commit = cache / "models--mlfoundations--fasttext-oh-eli5", "0" * 40
    for folder in ("refs", f"snapshots/{commit}"):
        (root / folder).mkdir(parents=True)
    (root / "refs/main").write_text(commit)
    labelled = [("hq", "the river is old"), ("cc", "buy now")] * 20
    classifiers.train(root / f"snapshots/{commit}/model.bin", labelled)
    return cache


def environment(site):
    path = os.pathsep.join([str(site / "bin"), os.environ["PATH"]])
    return os.environ | {
        "PYTHONPATH": f"{site}{os.pathsep}{os.environ['PYTHONPATH']}",
        "PATH": path,
        "HF_HUB_OFFLINE": "1",
    }


def test_the_wheel_carries_the_index_the_reader_the_types_and_a_small_demo(installed, tmp_path):
    where = run(
        [sys.executable, "-c", "import rp2_utils; print(rp2_utils.__file__)"],
        tmp_path,
        environment(installed),
    )
    package = installed / "rp2_utils"
    assert where.strip() == str(package / "__init__.py")
    index = (package / "corpus/missing_duplicates.json").read_bytes()
    assert index == (ROOT / "missing_duplicates.json").read_bytes()
    assert (package / "py.typed").exists()
    assert "compiled reader" in run(["rp2", "--version"], tmp_path, environment(installed))
    assert 0 < sum(path.stat().st_size for path in package.glob("corpus/demo/*/*/*/*")) < 300_000


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=() if page == PAGES[0] else pytest.mark.slow)
        for page in PAGES
        if blocks(page)
    ],
)
def test_the_examples_run(page, installed, s3, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(with_a_classifier(tmp_path / "hub")))
    printed = ""
    for language, code in blocks(page):
        if language == "output":
            assert [line for line in code.splitlines() if line not in printed] == [], printed
        elif language == "toml" or re.match(r"# \w+\.py\n", code):
            (tmp_path / code.split()[1]).write_text(code)
        else:
            runner = ["bash", "-euc"] if language == "sh" else [sys.executable, "-c"]
            printed = run([*runner, code], tmp_path, environment(installed))
            assert printed or "assert" in code


def headings(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)
    titles = re.findall(r"^#+ (.*)", prose, re.M)
    return [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_the_readme_lists_every_page(page):
    for target, heading in re.findall(r"\]\(([^):#]*)#?([\w-]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists() and (not heading or heading in headings(path)), (target, heading)
    assert page.name == "README.md" or f"(docs/{page.name})" in PAGES[0].read_text()


def test_the_architecture_page_names_every_folder_and_only_files_that_exist():
    page, package = (ROOT / "docs/architecture.md").read_text(), ROOT / "rp2_utils"
    folders = [path.parent.name for path in package.glob("*/__init__.py")]
    assert [name for name in folders if f"`{name}`" not in page] == []
    files = re.findall(r"`(\w+/\w+\.py)`", page)
    assert len(files) >= 10 and [name for name in files if not (package / name).exists()] == []


def test_every_task_has_an_example_whose_result_is_checked():
    tasks = PAGES[0].read_text().partition("| Tasks |")[2].partition("| Reference |")[0]
    pages = {ROOT / path for path in re.findall(r"docs/[\w-]+\.md", tasks)}
    assert len(pages) >= 6
    for page in pages:
        assert any(kind == "output" or "assert" in code for kind, code in blocks(page)), page.name
