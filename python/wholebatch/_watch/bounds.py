"""Tells a buffer that is still filling from a leak.

For a while the two grow alike, so counting cannot tell them apart. A container may state its bound,
and otherwise the source code around the holder may show that something trims it.
"""

import ast
import linecache
import queue
from collections import deque
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

from .paths import Link
from .roots import LRU_CACHE, attributes, is_a

_REMOVALS = {"pop", "popleft", "popitem", "clear", "remove", "discard", "detach_", "get_nowait"}
_REMOVALS |= {"heappop", "heappushpop", "heapreplace"}
_JOINS = {"cat", "concat", "concatenate", "stack", "hstack", "vstack", "append"}
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_LOOPS = (ast.For, ast.AsyncFor, ast.While)
_UNKNOWN = object()


def room_left(links: list[Link]) -> int | None:
    """How many more items fit, if a container on the path states a bound."""
    for link in links:
        value: Any = link.value
        # If the path continues, one item is growing, and `maxlen` does not bound that.
        if is_a(value, deque) and value.maxlen is not None and link is links[-1]:
            return value.maxlen - len(value)
        if is_a(value, queue.Queue) and value.maxsize > 0:
            return value.maxsize
        if is_a(value, LRU_CACHE) and (info := value.cache_info()).maxsize is not None:
            return int(info.maxsize - info.currsize)
    return None


class Uses:
    """What the source code does with a holder.

    It looks for the last name of the holder's path, in the function that has the variable and in
    the methods of the objects on the path. Without source code, it finds no use.
    """

    def __init__(self, links: list[Link], files: dict[str, ast.Module]) -> None:
        self._files = files
        self._is_cache = any(is_a(link.value, LRU_CACHE) for link in links)
        self._scopes: list[_Scope] = []
        names = [link.name for link in links if link.name and link.name.isidentifier()]
        if not names:
            return
        for link in links:
            if (namespace := link.namespace) is not None:
                variables = (namespace.outer or {}) | namespace.variables
                self._add(namespace.source, names[-1], variables)
        for link in links[:-1]:
            for kind in type(link.value).__mro__:
                for method in list(vars(kind).values()):
                    if is_a(method, FunctionType):
                        self._add_method(method, names[-1], link.value)
        for scope in list(self._scopes):
            for helper, parameter in scope.helpers():
                self._add(helper.__code__, parameter, helper.__globals__)

    def reset_it(self) -> bool:
        """Whether they pop from it, empty it or detach it whenever a count is reached."""
        return any(scope.resets() for scope in self._scopes)

    def cap_it(self) -> bool:
        """Whether they keep only a slice of it, or add to it only while it is short."""
        return any(scope.caps() for scope in self._scopes)

    def extend_it(self) -> bool:
        """Whether they make it anew from itself and more, as in `x = torch.cat([x, y])`."""
        return any(scope.extends() for scope in self._scopes)

    def memoize_in_it(self) -> bool:
        """Whether they look things up in it, as in a cache."""
        return self._is_cache or any(scope.looks_up() for scope in self._scopes)

    def _add_method(self, method: FunctionType, name: str, owner: object) -> None:
        while is_a(inner := attributes(method).get("__wrapped__"), FunctionType):
            method = inner
        code = method.__code__
        if name in code.co_names or name in code.co_varnames or name in code.co_consts:
            self._add(code, name, method.__globals__ | dict.fromkeys(code.co_varnames[:1], owner))

    def _add(self, source: CodeType | str | None, name: str, variables: dict[str, Any]) -> None:
        if isinstance(source, str):
            self._scopes.append(_Scope(self._parse(source), name, variables))
        elif source is not None:
            for node in ast.walk(self._parse(source.co_filename)):
                if isinstance(node, _FUNCTIONS) and node.name == source.co_name:
                    first = min(part.lineno for part in [node, *node.decorator_list])
                    if first == source.co_firstlineno:
                        self._scopes.append(_Scope(node, name, variables))

    def _parse(self, file: str) -> ast.Module:
        if file not in self._files:
            try:
                self._files[file] = ast.parse("".join(linecache.getlines(file)))
            except (SyntaxError, ValueError, RecursionError):
                self._files[file] = ast.parse("")
        return self._files[file]


class _Scope:
    """What one function or file does with one name."""

    def __init__(self, tree: ast.AST, name: str, variables: dict[str, Any]) -> None:
        self._tree, self._name, self._variables = tree, name, variables
        self._nodes = list(self._live(tree))

    def resets(self) -> bool:
        return any(map(self._is_reset_now_and_then, self._nodes))

    def caps(self) -> bool:
        return any(map(self._is_cap, self._nodes))

    def extends(self) -> bool:
        joins = [node for node in self._nodes if self._is_join(node)]
        # A variable that each iteration loads anew and then pads does not grow between them.
        for loop in self._nodes:
            if isinstance(loop, _LOOPS) and any(join in loop.body for join in joins):
                is_loaded = not isinstance(loop, ast.While) and self._mentions(loop.target)
                if is_loaded or any(self._is_reset(statement) for statement in loop.body):
                    return False
        return bool(joins)

    def looks_up(self) -> bool:
        for node in self._nodes:
            match node:
                case (
                    ast.Compare(ops=[ast.In() | ast.NotIn()], comparators=[table])
                    | ast.Call(func=ast.Attribute(table, "get" | "setdefault"))
                ) if self._mentions(table):
                    return True
        return False

    def helpers(self) -> Iterator[tuple[FunctionType, str]]:
        """The functions that it is passed to, and the name that it has there."""
        for node in self._nodes:
            if isinstance(node, ast.Call) and is_a(helper := self._value(node.func), FunctionType):
                code = helper.__code__
                for argument, name in zip(node.args, code.co_varnames, strict=False):
                    if self._is_it(argument):
                        yield helper, name

    def _live(self, node: ast.AST, is_repeated: bool = False) -> Iterator[ast.AST]:
        """The nodes that may run at each step: those in the loop that no option turns off."""
        if isinstance(node, (ast.Module, *_FUNCTIONS)):
            is_local = isinstance(node, ast.Module) or self._is_local_to(node)
            if is_local and node is not self._tree:
                return  # Its variable is another of the same name.
            has_loop = any(isinstance(inner, _LOOPS) for inner in ast.walk(node))
            is_repeated = not (is_local and has_loop)
        elif isinstance(node, _LOOPS):
            is_repeated = True
        elif isinstance(node, ast.If) and self._is_off(node.test):
            for branch in node.orelse:
                yield from self._live(branch, is_repeated)
            return
        if is_repeated:
            yield node
        for child in ast.iter_child_nodes(node):
            yield from self._live(child, is_repeated)

    def _is_local_to(self, function: ast.AST) -> bool:
        is_bound = False
        for node in ast.walk(function):
            match node:
                case ast.Global(names) | ast.Nonlocal(names) if self._name in names:
                    return False
                case ast.Name(self._name, ast.Store()):
                    is_bound = True
        return is_bound

    def _is_reset_now_and_then(self, node: ast.AST) -> bool:
        if not isinstance(node, ast.If | ast.While):
            return False
        is_due = any(map(self._is_length, ast.walk(node.test))) or (
            isinstance(node, ast.If) and self._counts(node.test)
        )
        return is_due and any(self._is_release(x) for part in node.body for x in ast.walk(part))

    def _is_cap(self, node: ast.AST) -> bool:
        match node:
            case ast.If(ast.Compare(size, [ast.Lt() | ast.LtE()], [limit]), body):
                is_count = type(self._value(size)) is int and type(self._value(limit)) is int
                return (is_count or self._is_length(size)) and any(map(self._is_addition, body))
            case ast.If(
                ast.Compare(size, [ast.GtE() | ast.Eq()], [limit]), [ast.Return() | ast.Continue()]
            ) if type(count := self._value(limit)) is int and count > 1:
                return self._is_length(size)
            case ast.If(ast.Compare(size, [ast.Gt() | ast.GtE()]), body, orelse):
                adds_if_full = any(map(self._is_addition, body))
                return self._is_length(size) and any(map(self._is_addition, orelse)) > adds_if_full
            case ast.Assign([target], value) if self._is_it(target):
                return any(map(self._is_slice_of_it, ast.walk(value)))
            case ast.Delete([target]):
                return self._is_slice_of_it(target)
            case ast.Subscript(table, ast.BinOp(op=ast.Mod()), ast.Store()):
                return self._is_it(table)
        return False

    def _is_length(self, node: ast.AST) -> bool:
        match node:
            case ast.Call(ast.Name("len"), [sized]):
                return self._mentions(sized) or _word(sized) == "self"
        return False

    def _is_slice_of_it(self, node: ast.AST) -> bool:
        """As in `x[1:]`, `x[:, :10]` and `torch.cat([x, y])[-100:]`."""
        if not isinstance(node, ast.Subscript) or not self._mentions(node.value):
            return False
        parts = ast.walk(node.slice)
        return any(isinstance(part, ast.Slice) and (part.lower or part.upper) for part in parts)

    def _counts(self, test: ast.expr) -> bool:
        """Whether a condition comes true now and then, by a count."""
        for node in ast.walk(test):
            match node:
                case ast.BinOp(op=ast.Mod()) | ast.Compare(ops=[ast.Gt() | ast.GtE()]):
                    return True
                case ast.Compare(ops=[ast.Eq()], comparators=[limit]):
                    if type(count := self._value(limit)) is int and count > 1:
                        return True
        return False

    def _is_addition(self, statement: ast.AST) -> bool:
        match statement:
            case ast.Expr(ast.Call(ast.Attribute(table, "append" | "add" | "extend" | "insert"))):
                return self._mentions(table)
            case ast.Expr(ast.Call(ast.Attribute(_, "heappush"), [table, _])):
                return self._mentions(table)
            case ast.Assign([ast.Subscript(table, key)]):  # Not `items[self.position] = item`.
                return self._mentions(table) and not isinstance(key, ast.Attribute)
        return False

    def _is_release(self, node: ast.AST) -> bool:
        match node:
            case ast.Call(ast.Attribute(_, method)) if method in _REMOVALS:
                return self._mentions(node)
            case ast.Delete():
                return self._mentions(node)
            case ast.Assign(targets, value) if any(map(self._mentions, targets)):
                words = [_word(inner) or "" for inner in ast.walk(value)]
                is_cut = any("detach" in word or "repackage" in word for word in words)
                return (is_cut and self._mentions(value)) or self._is_reset(node)
        return False

    def _is_reset(self, node: ast.AST) -> bool:
        if not isinstance(node, ast.Assign) or self._mentions(node.value):
            return False
        targets = [part for target in node.targets for part in getattr(target, "elts", [target])]
        return any(map(self._is_it, targets))

    def _is_join(self, node: ast.AST) -> bool:
        match node:
            case ast.AugAssign(target, ast.Add()):
                return self._is_it(target) and not self._is_tensor(target)
            case ast.Assign([target], value) if self._is_it(target):
                return any(
                    (isinstance(inner, ast.Call) and _word(inner.func) in _JOINS)
                    or (isinstance(inner, ast.List | ast.Tuple) and not self._is_tensor(target))
                    for inner in ast.walk(value)
                ) and self._mentions(value)
        return False

    def _is_tensor(self, node: ast.expr) -> bool:
        return hasattr(type(self._value(node)), "shape")

    def _is_it(self, node: ast.AST) -> bool:
        if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Slice):
            node = node.value  # `x[:] = x[-10:]`
        return _word(node.slice if isinstance(node, ast.Subscript) else node) == self._name

    def _mentions(self, node: ast.AST) -> bool:
        return any(_word(inner) == self._name for inner in ast.walk(node))

    def _is_off(self, test: ast.expr) -> bool:
        """Whether an option makes the condition false."""
        match test:
            case ast.BoolOp(ast.And(), operands):
                return any(map(self._is_off, operands))
            case ast.UnaryOp(ast.Not(), operand):
                return self._value(operand) is True
            case ast.Compare(option, [ast.IsNot()], [ast.Constant(None)]):
                return self._value(option) is None
        value = self._value(test)
        return value is None or (type(value) in (bool, int) and not value)

    def _value(self, node: ast.expr) -> object:
        """The value of a constant, variable or plain attribute, without running any user code."""
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return self._variables.get(name, _UNKNOWN)
            case ast.Attribute(owner, name):
                return attributes(self._value(owner)).get(name, _UNKNOWN)
        return _UNKNOWN


def _word(node: ast.AST) -> str | None:
    match node:
        case ast.Name(word) | ast.Attribute(_, word) | ast.Constant(str(word)):
            return word
    return None
