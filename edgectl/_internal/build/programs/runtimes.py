"""What Python and Node need of a build, beyond what any program does."""

import json
import posixpath
import re
from collections.abc import Iterable, Mapping

from edgectl._internal import places
from edgectl._internal.build import cache
from edgectl._internal.build.programs import root
from edgectl._internal.build.programs.contents import CHUNK, Content
from edgectl._internal.build.programs.errors import ProgramError
from edgectl._internal.build.programs.executables import Executable
from edgectl._internal.build.programs.mirroring import Mirror
from edgectl._internal.build.programs.root import File, Layer, Root

NODE_VARIABLE = "NODE_OPTIONS"
_NODE_SCRIPT = "/.edgectl/node.cjs"
NODE_OPTION = f"--require={_NODE_SCRIPT}"
# Debian and others keep some of Node's built-in modules in files, whose paths are in the program.
_NODE_BUILT_IN = re.compile(
    rb"/usr/(?:share/nodejs|lib/node_modules)(?:/\w[\w.-]{0,63}){1,8}\.js\0"
)
_LONGEST_PATH = 1024
_MAX_BUILT_INS = 32


def check_python(tree: Root, executable: Executable, environment: Mapping[str, str]) -> None:
    """Refuses a Python that has no standard library, whose own message would not say what to do."""
    folder, name = posixpath.split(executable.path)
    if not re.fullmatch(r"python3\.[0-9]+", name) or "PYTHONHOME" in environment:
        return
    landmarks = ("/os.py", "/os.pyc", f"/{name.replace('.', '')}.zip")
    if not any(path.endswith(landmarks) for path, _ in tree.walk()):
        library = posixpath.join(posixpath.dirname(folder), "lib", name)
        fix = f"Add it under `files`, as `{library}: {library}`."
        raise ProgramError(f"`{name}` cannot start without its standard library", fix)


def prepare_node(mirror: Mirror) -> bool:
    """If any of the files is Node, adds what that needs, and returns True.

    The program must then get NODE_OPTION in NODE_VARIABLE. Node is known by its content, since an
    entrypoint script may start it, and an app may be packaged with it under another name.
    """
    files = (node for _, node in mirror.root.walk() if isinstance(node, File))
    nodes = {file.content.digest: file.content for file in files if file.content.is_node}
    if not nodes:
        return False
    script = Content.of((places.TEMPLATES / "programs/node.cjs").read_bytes())
    mirror.root.put(_NODE_SCRIPT, File(script, Layer(root.GENERATED)))
    if mirror.uses_this_machine:
        for content in nodes.values():
            for path in _built_in_files(content):
                mirror.add_data_file(path)
    return True


def _built_in_files(node: Content) -> Iterable[str]:
    def find() -> list[str]:
        windows = (node.read(at, CHUNK + _LONGEST_PATH) for at in range(0, node.size, CHUNK))
        found = {path for window in windows for path in _NODE_BUILT_IN.findall(window)}
        return sorted(path[:-1].decode() for path in found)[:_MAX_BUILT_INS]

    entry = cache.entry("Node's files", node.digest)
    return list(
        json.loads(cache.cached(entry, lambda to: to.write_text(json.dumps(find()))).read_bytes())
    )
