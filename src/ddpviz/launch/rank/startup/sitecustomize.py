"""Python runs this as it starts, in each process of a program that ddpviz has put this folder on the path of."""

import importlib
import os
import sys


def _follow() -> None:
    folder = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != folder]
    # Python runs one sitecustomize only, so this one runs the user's.
    ours = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)
        # A process may have kept the variables of a run that is over.
        if os.path.isdir(os.environ.get("DDPVIZ_FOLLOW_FOLDER", "")):
            _start()
        elif "DDPVIZ_FOLLOW_SERIES" in os.environ:  # its writes would reach the user's files
            sys.stderr.write("The ddpviz run that this process belongs to is over.\n")
            os._exit(1)


def _start() -> None:
    try:
        from ddpviz.launch.rank.followed import follow
    except (ImportError, SyntaxError):
        sys.stderr.write(f"ddpviz is not installed for {sys.executable}, so it cannot follow this process.\n")
    else:
        follow()


_follow()
