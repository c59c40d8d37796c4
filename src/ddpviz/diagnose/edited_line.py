"""Writes out the fix for an in-place write, as an edit of the user's own statement."""

import ast
from contextlib import suppress
from typing import NamedTuple

from ddpviz.diagnose.explanations import MAX_LINE
from ddpviz.trace import Fix, Trace
from ddpviz.trace.events import INDEX_ASSIGNMENT, Conflict, Graph, GraphNode, Overwrite, Where
from ddpviz.trace.fixes import advise
from ddpviz.trace.parsed import ParsedRank

_MOST_LINES = 6
# Each operator's sign, and the method under which torch may report it.
_OPERATORS = {
    ast.Add: ("+", "add_"),
    ast.Sub: ("-", "sub_"),
    ast.Mult: ("*", "mul_"),
    ast.Div: ("/", "div_"),
    ast.Pow: ("**", "pow_"),
    ast.BitAnd: ("&", "bitwise_and_"),
    ast.BitOr: ("|", "bitwise_or_"),
}
_READS_NO_VALUE = ("shape", "size", "dim", "ndim", "numel", "dtype", "device", "clone", "new_")


class _Statement(NamedTuple):
    text: str
    node: ast.stmt
    lines: set[Where]

    def source(self, node: ast.AST) -> str:
        return ast.get_source_segment(self.text, node) or ""


def out_of_place(trace: Trace, rank: ParsedRank, write: Overwrite, conflicts: list[Conflict]) -> list[Fix]:
    """`conflicts` are all that this line's writes caused. Where no edit is certain, the advice is general."""
    (general,) = advise("out-of-place")
    statement = _statement_at(trace, write.where)
    edit = _edit(statement, rank, write, conflicts) if statement else None
    return [Fix(general.id, *edit) if edit and len(edit[0]) < 3 * MAX_LINE else general]


def _edit(
    statement: _Statement, rank: ParsedRank, write: Overwrite, conflicts: list[Conflict]
) -> tuple[str, str] | None:
    """The advice and its cost. The write must be the statement's own, and not that of something it calls."""
    values: list[ast.expr]
    match statement.node:
        case ast.Assign(targets=[ast.Subscript() as target], value=value) if write.op == INDEX_ASSIGNMENT:
            values = [value]
        case ast.AugAssign(target=target, op=op, value=value) if type(op) in _OPERATORS:
            sign, method = _OPERATORS[type(op)]
            if write.op not in (f"{sign}=", method):
                return None
            # `items[0] += x` ends in an index assignment only if `items` is a tensor, and not a list.
            writes = (each for conflict in conflicts for each in conflict.writes)
            if not any(each.op == INDEX_ASSIGNMENT and each.where == write.where for each in writes):
                name, operand = statement.source(target), statement.source(value)
                is_simple = isinstance(
                    value, ast.Name | ast.Attribute | ast.Subscript | ast.Call | ast.Constant
                )
                line = f"{name} = {name} {sign} {operand if is_simple else f'({operand})'}"
                return f"Write the line as `{_on_one_line(line)}`.", _other_names(name)
            values = [value]
        case ast.Expr(ast.Call(func=ast.Attribute(value=target, attr=write.op)) as call):
            values = [*call.args, *(keyword.value for keyword in call.keywords)]
            if isinstance(target, ast.Subscript) and not isinstance(target.slice, ast.Slice | ast.Tuple):
                return None  # it may be an item of a list
        case _:
            return None
    tensor = target.value if isinstance(target, ast.Subscript) else target
    name = statement.source(tensor)
    reads = [read for value in values for read in _reads(value, ast.unparse(tensor))]
    edited = f"`{_on_one_line(_with_clones(statement.text, reads))}`"
    if reads and _saved_only_what_it_read(rank, statement, conflicts):
        return f"Write the line as {edited}, so that backward has its own copy of what was read.", ""
    if not all(part.isidentifier() for part in name.split(".")):
        return None
    rest = f", and write it as {edited}" if reads else ""
    return f"Put `{name} = {name}.clone()` just before this line{rest}.", _other_names(name)


def _other_names(name: str) -> str:
    return f"Any other variable that shares memory with `{name}` then keeps the old values."


def _statement_at(trace: Trace, where: Where | None) -> _Statement | None:
    if where is None:
        return None
    places = [Where(where.file, where.line + more) for more in range(_MOST_LINES)]
    for count in range(1, _MOST_LINES + 1):
        text = "\n".join(map(trace.code, places[:count]))
        with suppress(SyntaxError, ValueError, RecursionError, MemoryError):
            body = ast.parse(text).body
            return _Statement(text, body[0], set(places[:count])) if len(body) == 1 else None
    return None


def _reads(node: ast.AST, tensor: str) -> list[ast.expr]:
    """The expressions in `node` that read the values of `tensor`, each with its indexing."""
    inner = node.value if isinstance(node, ast.Attribute) and node.attr.startswith(_READS_NO_VALUE) else node
    whole = inner
    while isinstance(whole, ast.Subscript) and ast.unparse(whole) != tensor:
        whole = whole.value
    if isinstance(inner, ast.expr) and ast.unparse(whole) == tensor:
        return [inner] if inner is node else []
    return [read for child in ast.iter_child_nodes(node) for read in _reads(child, tensor)]


def _with_clones(text: str, reads: list[ast.expr]) -> str:
    lines = [line.encode() for line in text.split("\n")]  # the ast module's columns count bytes
    for row, column in sorted(
        (((read.end_lineno or 1) - 1, read.end_col_offset) for read in reads), reverse=True
    ):
        lines[row] = lines[row][:column] + b".clone()" + lines[row][column:]
    return b"\n".join(lines).decode()


def _on_one_line(code: str) -> str:
    """Without its comments."""
    statement = ast.parse(code).body[0]
    return ast.unparse(statement) if "\n" in code else ast.get_source_segment(code, statement) or code


def _saved_only_what_it_read(rank: ParsedRank, statement: _Statement, conflicts: list[Conflict]) -> bool:
    """Whether the graph shows that each overwritten save is a slice that this statement took."""
    graph = next((graph for graph in rank.events_of(Graph) if graph.index > conflicts[0].index), None)
    nodes, overwritten = graph.nodes if graph else [], {conflict.save.index for conflict in conflicts}

    def is_slice(node: GraphNode) -> bool:
        while not (node.op == "getitem" and node.where in statement.lines):
            if len(node.parents) != 1 or node.saves:  # a reshape has one input, and saves nothing
                return False
            node = nodes[node.parents[0]]
        return True

    explained: set[int] = set()
    for node in nodes:
        held = overwritten.intersection(node.saves)
        if held and len(held) <= sum(is_slice(nodes[parent]) for parent in node.parents):
            explained |= held
    return explained == overwritten
