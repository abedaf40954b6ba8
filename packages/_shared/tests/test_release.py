import pytest

from release import PACKAGES, PACKAGES_FOLDER, release_of, version_of

CHANGELOG = "# Changelog\n\n## 1.2.0\n\n- New.\n\n## 1.1.0\n\n- Old.\n"


def release(folder, tag, changelog):
    files = {"CHANGELOG.md": changelog, "src/module/__init__.py": '__version__ = "1.2.0"\n'}
    (folder / "conv1d-varlen-states/src/module").mkdir(parents=True)
    for name, text in files.items():
        (folder / "conv1d-varlen-states" / name).write_text(text)
    return release_of(tag, folder)


def test_a_tag_gives_its_package_and_the_newest_notes(tmp_path):
    assert release(tmp_path, "conv1d-varlen-states-v1.2.0", CHANGELOG) == ("conv1d-varlen-states", "- New.\n")


@pytest.mark.parametrize(
    ("tag", "changelog", "message"),
    [
        ("v1.2.0", CHANGELOG, "must be PACKAGE-vVERSION for one of kv-copy"),
        ("other-v1.2.0", CHANGELOG, "must be PACKAGE-vVERSION"),
        ("conv1d-varlen-states-v1.1.0", CHANGELOG, "__version__ is 1.2.0"),
        ("conv1d-varlen-states-v1.2.0", CHANGELOG.replace("1.2.0", "Unreleased"), "must start with '## 1.2.0'"),
        ("conv1d-varlen-states-v1.2.0", CHANGELOG.replace("- New.", ""), "must start with '## 1.2.0'"),
        ("conv1d-varlen-states-v1.2.0", "# Changelog\n", "must start with '## 1.2.0'"),
    ],
)
def test_a_disagreement_stops_the_release(tag, changelog, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        release(tmp_path, tag, changelog)


@pytest.mark.parametrize("package", PACKAGES)
def test_each_package_could_be_released(package):
    assert release_of(f"{package}-v{version_of(PACKAGES_FOLDER / package)}")[0] == package
