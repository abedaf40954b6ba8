"""Build, test and benchmark sessions. `nox -l` lists them."""

import os
import re
import shutil
import sys
from pathlib import Path

import nox

ROOT = Path(__file__).parent
SHARED = ROOT / "packages" / "_shared"
sys.path.insert(0, str(SHARED))

from races import errors_in  # noqa: E402
from release import PACKAGES, release_of  # noqa: E402

nox.options.default_venv_backend = "uv"
nox.options.reuse_venv = "yes"
nox.options.sessions = ["lint", "types", "check_generated", "tests"]


# Each torch pins its Triton, so the matrix has pairs.
TRITON_OF_TORCH = {
    "2.8.0": "3.4.0",
    "2.9.1": "3.5.1",
    "2.11.0": "3.6.0",
    "2.13.0": "3.7.1",
    "2.14.1": "3.8.0",
    "2.16.0": "3.9.0",
}
OLDEST, MIDDLE, NEWEST = "2.8.0", "2.11.0", "2.16.0"
CI_TAGS = {OLDEST: ["oldest"], MIDDLE: ["middle"], NEWEST: ["newest"]}
PYTEST = ("pytest", "-q", "-n", "auto", "--maxprocesses=4")
GPU_PYTEST = (*PYTEST, "--maxprocesses=16")  # compiling takes most of the time
RUNTIME_TESTS = "packages/_shared/tests/runtime"  # they use kv-copy's copy, and so run with it in every cell
TRANSFORMERS_TESTS = sorted(map(str, ROOT.glob("tests-integration/test_transformers*.py")))

SANITIZED_TESTS = {
    "memcheck": "not not_for_sanitizer",
    # It takes minutes for one test at a production size.
    "racecheck": "not not_for_sanitizer and not large and (racecheck or not gpu)",
}
PACKAGE_PATHS = tuple(f"packages/{package}" for package in PACKAGES)
SANITIZED_PATHS = (*PACKAGE_PATHS, "tests-integration/test_large_caches.py", "tests-integration/test_under_load.py")
OLDER_GPUS = ("sm_80", "sm_86", "sm_89")
LONG_RUN = ("--seeds=4", "--sizes=6")  # of the property tests, which then make more than 50,000 calls

# Without bytecode, every import of torch takes twice as long.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


def group(name: str) -> tuple[str, ...]:
    return nox.project.dependency_groups(nox.project.load_toml(ROOT / "pyproject.toml"), name)


def cell(torch: str) -> list[str]:
    return [f"torch=={torch}", f"triton=={TRITON_OF_TORCH[torch]}; sys_platform == 'linux'"]


def cell_name(package: str, torch: str) -> str:
    return f"{package}-torch{torch}-triton{TRITON_OF_TORCH[torch]}"


def install_cell(session: nox.Session, torch: str, *requirements: str) -> None:
    if session.venv_backend == "none":  # `--no-venv` says to use the environment as it is
        return
    session.env["PYTHONPATH"] = None  # which could hide the installed wheel
    session.install(*cell(torch), *requirements)
    # A cell's environments share their bytecode, since compiling torch's takes as long as a package's tests.
    if os.name == "posix":
        prefix = ROOT / ".nox" / "bytecode"
        own, shared = prefix / Path(session.virtualenv.location).relative_to("/"), prefix / f"torch{torch}"
        for folder in (own.parent, shared):
            folder.mkdir(parents=True, exist_ok=True)
        if not own.exists():
            own.symlink_to(shared)
        session.env["PYTHONPYCACHEPREFIX"] = str(prefix)


def install_workspace(session: nox.Session, *requirements: str) -> None:
    install_cell(session, MIDDLE, *requirements, *(f"--editable=packages/{package}" for package in PACKAGES))


def build_wheel(session: nox.Session, package: str, folder: Path) -> Path:
    """Build the sdist, then the wheel from that sdist."""
    shutil.rmtree(folder, ignore_errors=True)
    session.run("uv", "build", "--quiet", "--out-dir", str(folder), f"packages/{package}", external=True)
    return next(folder.glob("*.whl"))


def build_and_check(session: nox.Session, package: str, folder: Path) -> Path:
    wheel = build_wheel(session, package, folder)
    session.run("twine", "check", "--strict", str(wheel), *map(str, folder.glob("*.tar.gz")))
    return wheel


def test_wheel(session: nox.Session, package: str, wheel: Path, torch: str, *options: str) -> None:
    install_cell(session, torch, *group("test"), f"--reinstall-package={package}", str(wheel))
    versions = "(version('torch').partition('+')[0], version('triton'))"
    wanted = (torch, TRITON_OF_TORCH[torch])
    session.run("python", "-c", f"from importlib.metadata import version; assert {versions} == {wanted}")
    passing = [0, 5] if "-k" in options else [0]  # pytest's 5 says that -k left a layer with no test
    paths = [f"packages/{package}", *[RUNTIME_TESTS] * (package == "kv-copy")]
    # Triton either interprets or compiles, for the life of a process.
    for layer in ([], ["--compiler"]):
        session.run(*PYTEST, *paths, *layer, *options, success_codes=passing)


@nox.session
def pipeline(session: nox.Session) -> None:
    """Run the five packages as one serving loop. Options follow `--`; try `-- --help`."""
    install_workspace(session, "numpy")
    session.run("python", "-m", "pipeline", *session.posargs, env={"PYTHONPATH": "tests-integration"})


@nox.session
def engine(session: nox.Session) -> None:
    """Answer the prompts after `--` with SmolLM2, served by the example engine. Try `-- --help`."""
    install_workspace(session, *group("integration"))
    session.run("python", "-m", "engine", *session.posargs, env={"PYTHONPATH": "tests-integration"})


@nox.session(venv_backend="none")
def tests(session: nox.Session) -> None:
    """Test every package in one cell of the matrix, then all of them together."""
    for package in PACKAGES:
        session.notify(f"matrix({cell_name(package, MIDDLE)})", ["--quick", *session.posargs])
    session.notify("integration")


@nox.session
@nox.parametrize(
    ("package", "torch"),
    [
        nox.param(package, torch, id=cell_name(package, torch), tags=[torch, *CI_TAGS.get(torch, [])])
        for torch in TRITON_OF_TORCH
        for package in PACKAGES
    ],
)
def matrix(session: nox.Session, package: str, torch: str) -> None:
    """Build one package, install its wheel alone, and test it."""
    if torch == NEWEST and sys.version_info < (3, 11):
        session.skip(f"torch {torch} needs Python 3.11 or later")
    wheel = build_wheel(session, package, Path(session.create_tmp()) / "dist")
    test_wheel(session, package, wheel, torch, *session.posargs)


def test_oldest_transformers(session: nox.Session) -> None:
    """Run the quick tests of triton-attn-unfused's extra with the oldest release that it declares."""
    project = nox.project.load_toml(ROOT / "packages" / "triton-attn-unfused" / "pyproject.toml")["project"]
    (requirement,) = project["optional-dependencies"]["transformers"]
    folder = Path(session.create_tmp()).resolve() / "oldest-transformers"
    session.install(f"--target={folder}", requirement.replace(">=", "=="))
    quick = "-m", "not pretrained", "-k", "not compile"
    # The newer huggingface-hub, which this folder hides, declares a pytest plugin that the older one lacks.
    env = {"PYTHONPATH": str(folder), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    session.run("pytest", "-q", "-p", "xdist", *TRANSFORMERS_TESTS, *quick, env=env)


@nox.session
def integration(session: nox.Session) -> None:
    """Test the packages together: the pipeline, pretrained models, and the shared tools."""
    install_workspace(session, *group("integration"))
    session.run(*PYTEST, "tests-integration", "packages/_shared", f"--ignore={RUNTIME_TESTS}", *session.posargs)
    if not session.posargs and session.venv_backend != "none":
        test_oldest_transformers(session)


def install_for_gpu(session: nox.Session) -> None:
    install_workspace(session, *group("integration"))
    session.run("python", "-c", "import torch; assert torch.cuda.is_available(), 'this session needs a GPU'")


@nox.session
def gpu(session: nox.Session) -> None:
    """Run every test on this machine's GPU, with a long run of the property tests. It needs 80 GB."""
    install_for_gpu(session)
    session.run(*GPU_PYTEST, *LONG_RUN, *session.posargs)
    session.run("pytest", "-q", "tests-integration", "-m", "timed")


@nox.session
@nox.parametrize("target", OLDER_GPUS, ids=OLDER_GPUS)
def older_gpu(session: nox.Session, target: str) -> None:
    """Run the kernels' tests and the pipeline on this machine's GPU, with the code generated for an older one."""
    install_for_gpu(session)
    paths = session.posargs or [
        *PACKAGE_PATHS,
        f"{RUNTIME_TESTS}/test_older_gpu.py",
        "tests-integration/test_pipeline.py",
    ]
    session.run(*GPU_PYTEST, f"--older-gpu={target}", "--kernels-only", *paths)


@nox.session
@nox.parametrize("tool", list(SANITIZED_TESTS), ids=list(SANITIZED_TESTS))
def sanitizer(session: nox.Session, tool: str) -> None:
    """Run the kernels' tests on this machine's GPU under a tool of compute-sanitizer."""
    install_for_gpu(session)
    session.env["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"  # or an overrun would land in the allocator's own block
    command = [
        *("compute-sanitizer", f"--tool={tool}", "--target-processes=all"),
        *("--padding=4096", "--report-api-errors=no", "--print-limit=0"),
        "--show-backtrace=device",  # before 2025.4.1, host backtraces keep Python's frames, and so every tensor, alive
        "--kernel-name=regex=^[a-z0-9_]+_kernel$",  # PyTorch's have C++ names
    ]
    strict = [*command, "--error-exitcode=1", *GPU_PYTEST]
    planted = f"{SHARED}/testkit/planted_faults.py::test_{tool}"
    report = session.run(
        *strict, "-n1", "--max-worker-restart=0", planted, external=True, silent=True, success_codes=[1]
    )
    found = "\n".join(errors_in(str(report))) if tool == "racecheck" else str(report)
    if not re.search(r"=====.* at (overrun|race)_kernel", found):
        session.error(f"{tool} missed a planted fault:\n{report}")
    tests = ["--kernels-only", "-m", SANITIZED_TESTS[tool], *(session.posargs or SANITIZED_PATHS)]
    if tool == "memcheck":
        session.run(*strict, *tests, external=True)
        return
    report = session.run(*command, *GPU_PYTEST, *tests, external=True, silent=True, env={"COMPILE_FOR_RACECHECK": "1"})
    print(*str(report).splitlines()[-2:], sep="\n")  # pytest's counts, and the sanitizer's
    if errors := errors_in(str(report)):
        session.error("\n".join(errors))


@nox.session(reuse_venv=False)
@nox.parametrize("package", PACKAGES, ids=PACKAGES)
def git_install(session: nox.Session, package: str) -> None:
    """Install one package alone from this repository's last commit, and run its README example elsewhere."""
    install_cell(session, MIDDLE, "numpy", f"git+{ROOT.as_uri()}#subdirectory=packages/{package}")
    session.run("python", str(SHARED / "testkit" / "readme.py"), f"packages/{package}/README.md")


@nox.session
def build(session: nox.Session) -> None:
    """Put the sdist and wheel of each package, or of those named after `--`, in dist/."""
    session.install(*group("release"))
    for package in session.posargs or PACKAGES:
        build_and_check(session, package, ROOT / "dist" / package)


@nox.session(reuse_venv=False)
def release(session: nox.Session) -> None:
    """Check the tag after `--`, then build and test its package alone. Leaves dist/TAG/ and its notes, dist/TAG.md."""
    if len(session.posargs) != 1:
        session.error("give one tag, as in `-s release -- kv-copy-v0.2.0`")
    (tag,) = session.posargs
    try:
        package, notes = release_of(tag)
    except ValueError as error:
        session.error(str(error))
    session.run(sys.executable, str(SHARED / "sync.py"), "--check", external=True)
    session.install(*group("release"))
    test_wheel(session, package, build_and_check(session, package, ROOT / "dist" / tag), MIDDLE, "--releasing")
    if package == "triton-attn-unfused":  # its transformers extra
        session.install(*group("integration"))
        session.run(*PYTEST, *TRANSFORMERS_TESTS, "tests-integration/test_recipes.py")
        test_oldest_transformers(session)
    (ROOT / "dist" / f"{tag}.md").write_text(notes, "utf-8")


@nox.session
@nox.parametrize("package", PACKAGES, ids=PACKAGES)
def mutants(session: nox.Session, package: str) -> None:
    """Drop each mask, 64-bit cast and stride of a package's kernels in turn, and see that its tests on a CPU fail."""
    install_workspace(session, *group("test"))
    session.run("python", str(SHARED / "mutate.py"), package, *session.posargs)


@nox.session(venv_backend="micromamba|mamba|conda")
def workflows(session: nox.Session) -> None:
    """Run actionlint on the GitHub workflows. It comes from conda-forge, through micromamba, mamba or conda."""
    session.conda_install("actionlint", "shellcheck", channel="conda-forge")
    session.run("actionlint")


@nox.session
def lint(session: nox.Session) -> None:
    """Run ruff on all code."""
    session.install(*group("lint"))
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")


@nox.session
def types(session: nox.Session) -> None:
    """Run mypy on the source."""
    session.install(f"torch=={MIDDLE}", *group("types"))
    session.run("mypy")


@nox.session
def docs(session: nox.Session) -> None:
    """Build the manual in dist/docs, and fail on a broken link."""
    session.install(*group("docs"))
    # The site mirrors the repository, so that the same links work in both. MkDocs would also walk all of .nox/.
    pages = Path(session.create_tmp()).resolve() / "pages"
    shutil.rmtree(pages, ignore_errors=True)
    shutil.copytree(ROOT, pages, ignore=shutil.ignore_patterns(".*", "dist", "__pycache__"))
    session.run("mkdocs", "build", "--strict", "--config-file=docs/mkdocs.yml", env={"PAGES": str(pages)})


@nox.session(venv_backend="none")
def sync(session: nox.Session) -> None:
    """Copy the shared run-time code into each package."""
    session.run(sys.executable, str(SHARED / "sync.py"))


@nox.session(venv_backend="none")
def check_generated(session: nox.Session) -> None:
    """Fail if a copy of the shared code, or a table of figures, is out of date."""
    session.run(sys.executable, str(SHARED / "sync.py"), "--check")
    session.run(sys.executable, "-m", "benchkit.report", "--check", env={"PYTHONPATH": str(SHARED)})


@nox.session
def bench(session: nox.Session) -> None:
    """Benchmark on this machine's GPU, beside the peers. Options follow `--`; try `-- --help`."""
    install_workspace(session, *group("bench"))
    session.run("python", "-m", "benchkit", *session.posargs, env={"PYTHONPATH": str(SHARED)})


@nox.session
def report(session: nox.Session) -> None:
    """Rewrite the docs' tables and chart from the committed benchmark results."""
    session.install(*group("bench"))
    session.run("python", "-m", "benchkit.report", env={"PYTHONPATH": str(SHARED)})
