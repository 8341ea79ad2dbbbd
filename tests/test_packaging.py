import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_all_that_is_imported_is_declared():
    """One that only came with another package could go with that one's next release."""

    def name_of(requirement):
        return re.match(r"[\w-]+", requirement)[0].lower().replace("_", "-")

    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    extras, seq_ids = project["optional-dependencies"], packages_distributions()
    declared = set(map(name_of, [*project["dependencies"], *extras["triton"], *extras["ray"]]))
    source = "".join(path.read_text("utf-8") for path in ROOT.glob("offload/**/*.py"))
    imported = re.findall(
        r"^ *(?:from (\w+)[\w.]* import |import (\w+)[\w.]*(?: as \w+)?$)", source, re.MULTILINE
    )
    foreign = set(map("".join, imported)) - {"offload", *sys.stdlib_module_names}
    assert {"numpy", "torch"} < foreign
    assert not [each for each in foreign if declared.isdisjoint(map(name_of, seq_ids.get(each, [each])))]
