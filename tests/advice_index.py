"""Find, from the source code, the finding codes whose advice can name an option."""

import ast
from collections import defaultdict

from helpers import ROOT

ADVICE_ARGUMENT_INDICES = {"Check": 1, "make_finding": 3}


def collect_names(node):
    """Return the names and attributes in `node`, except those of a raised error."""
    if isinstance(node, ast.Raise):
        return set()
    names = {getattr(node, "id", None) or getattr(node, "attr", None)} - {None}
    return names.union(*map(collect_names, ast.iter_child_nodes(node)))


def index_definitions(statements):
    """Map each name to the `statements` that define it or call one of its methods."""
    definitions = defaultdict(list)
    for statement in statements:
        match statement:
            case (
                ast.FunctionDef(name=name)
                | ast.Assign(targets=[ast.Name(id=name)])
                | ast.AnnAssign(target=ast.Name(id=name))
                | ast.AugAssign(target=ast.Name(id=name))
                | ast.Expr(value=ast.Call(func=ast.Attribute(value=ast.Name(id=name))))
            ):
                definitions[name].append(statement)
    return definitions


def depends_on_option(expression, definitions):
    visited_names = set()
    names = collect_names(expression)
    while new_names := names - visited_names:
        visited_names |= new_names
        names = set().union(
            *(collect_names(node) for name in new_names for node in definitions.get(name, []))
        )
    return "Option" in visited_names


def resolve_code(expression, definitions):
    """Return the string that `expression` is or names; None for `check.code` and loop variables."""
    if isinstance(expression, ast.Name) and expression.id in definitions:
        expression = definitions[expression.id][0].value
    return expression.value if isinstance(expression, ast.Constant) else None


def find_codes_with_options():
    sources = [path.read_text() for path in (ROOT / "tabular").rglob("*.py")]
    statements = [
        member
        for source in sources
        if "from tabular.findings import" in source
        for statement in ast.parse(source).body
        for member in (statement.body if isinstance(statement, ast.ClassDef) else [statement])
        if not isinstance(member, ast.AnnAssign) or member.value
    ]
    global_definitions = index_definitions(statements)
    codes = set()
    for statement in statements:
        definitions = global_definitions | index_definitions(ast.walk(statement))
        for call in ast.walk(statement):
            if not isinstance(call, ast.Call):
                continue
            index = ADVICE_ARGUMENT_INDICES.get(getattr(call.func, "id", None))
            if index is None:
                continue
            advice = call.args[index : index + 1]
            advice += [keyword.value for keyword in call.keywords if keyword.arg == "advice"]
            if advice and depends_on_option(advice[0], definitions):
                codes.add(resolve_code(call.args[0], definitions))
    return codes - {None}
