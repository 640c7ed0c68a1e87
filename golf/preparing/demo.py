"""The demo corpus: the English documentation that every Python carries."""

import ast
import hashlib
import re
import sysconfig
import warnings
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

NOT_DOCUMENTATION = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings", "pydoc_data"}
SHORTEST_DOCUMENT, SHORTEST_REPEAT = 400, 60  # characters


def module_docstrings() -> Iterator[str]:
    """Each module's docstrings, joined. Modules are parsed, since importing some has side effects."""
    root = Path(sysconfig.get_path("stdlib"))
    for top in sorted(path for path in root.iterdir() if path.name not in NOT_DOCUMENTATION):
        for path in sorted(top.rglob("*.py")) if top.is_dir() else [top]:
            if path.suffix != ".py" or NOT_DOCUMENTATION.intersection(path.relative_to(root).parts):
                continue
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                nodes = ast.walk(ast.parse(path.read_bytes()))
            documented = (node for node in nodes if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef))
            yield "\n\n".join(filter(None, map(ast.get_docstring, documented)))


def demo_documents() -> list[str]:
    """In a fixed shuffled order. A repeated paragraph is kept once, or validation text would be trained on."""
    seen: set[str] = set()
    documents = []
    for text in (*topics.values(), *module_docstrings()):
        paragraphs = []
        for paragraph in re.split(r"\n\s*\n", text.encode(errors="replace").decode()):
            words = " ".join(paragraph.split())
            if len(words) < SHORTEST_REPEAT or words not in seen:
                paragraphs.append(paragraph)
            seen.add(words)
        if sum(map(len, paragraphs)) >= SHORTEST_DOCUMENT:
            documents.append("\n\n".join(paragraphs))
    return sorted(set(documents), key=lambda text: hashlib.sha256(text.encode()).digest())
