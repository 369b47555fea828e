import ast

from tests.support import ROOT

CARRIERS = {"Finding", "Problem", "TuningError", "EngineFailedError", "UnsupportedError", "Failure"}
NEED_NO_HELP = {"Applied", "AsExpected", "Caution", "Corrected", "Evicted", "ProfileRef", "Ready", "Tuned"}


def reasons():
    """The first argument of every call that carries a reason to the status."""
    for path in [path for part in ("operator", "tuner-job", "vllm-plugin") for path in (ROOT / part).rglob("*.py")]:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Call) and getattr(node.func, "id", None) in CARRIERS:
                first = [*node.args, *(each.value for each in node.keywords)][0]
                if isinstance(first, ast.Constant):
                    yield first.value


def test_every_reason_is_explained():
    page, found = (ROOT / "docs/troubleshooting.md").read_text(), set(reasons())
    assert len(found) > 30
    assert sorted(each for each in found - NEED_NO_HELP if f"`{each}`" not in page) == []
