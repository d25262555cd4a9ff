"""Mutation run on the decision and the gate: python benchmarks/guard_mutation.py [OPTION...] [MODULE...]

Each mutant is one small change to the source, tried in a fork of a pytest session that has already run.
One that changes no behaviour is explained in guard_mutation_survivors.txt and not tried; any other survivor
fails the run. Given the results of an earlier run, it starts each mutant with the test that killed it then;
with --resume, which is for an unchanged source, it skips those mutants.
"""

import argparse
import ast
import copy
import gc
import importlib
import os
import signal
import sys
import time
from collections import Counter
from pathlib import Path

import pytest
from _pytest.runner import runtestprotocol

MODULES = ("sensor_monitor", "process_monitor", "link_monitor", "state_machine", "safe_action", "supervisor")
MODULES += ("output_gate", "dwell_monitor", "dwell_time")
# Only the module's own test file runs against these modules' mutants, which makes a survivor fast.
UNIT_MODULES = ("noise_monitor", "response_monitor", "setpoint_monitor", "guard_settings", "early_cycle")
UNIT_MODULES += ("saturation",)
MODULES += UNIT_MODULES
DEPLOY_TESTS = Path(__file__).parents[1] / "tests/deploy"
TEST_NAMES = [name for name in MODULES if not name.startswith("dwell")] + ["batch_decisions"]
TESTS = [str(DEPLOY_TESTS / f"safety/test_{name}.py") for name in TEST_NAMES]
TESTS += [str(DEPLOY_TESTS / "test_switches.py")]
# The conftest above loads torch, which makes every fork slower.
TESTS += ["-k", "not socket and not function_block", f"--confcutdir={DEPLOY_TESTS}"]
MUTANT_TIMEOUT_S = 30  # Of processor time, so that a busy machine kills no mutant.
OPERATORS = {ast.Lt: ast.LtE, ast.Gt: ast.GtE, ast.Eq: ast.NotEq, ast.Is: ast.IsNot, ast.In: ast.NotIn}
OPERATORS |= {ast.Add: ast.Sub, ast.Mult: ast.Div, ast.BitAnd: ast.BitOr, ast.And: ast.Or}
OPERATORS |= {new: old for old, new in OPERATORS.items()}
NAMES = {"any": "all", "all": "any", "minimum": "maximum", "maximum": "minimum", "min": "max", "max": "min"}
NAMES |= {"has_all_flags": "has_any_flag", "has_any_flag": "has_all_flags"}


def generate_replacements(node):
    """The mutations of `node`."""

    def copy_node(**fields):
        other = copy.copy(node)
        vars(other).update(fields)
        return other

    match node:
        case ast.Compare():
            for index, operator in enumerate(node.ops):
                yield copy_node(ops=[*node.ops[:index], OPERATORS[type(operator)](), *node.ops[index + 1 :]])
        case ast.BinOp() | ast.BoolOp() | ast.AugAssign() if type(node.op) in OPERATORS:
            yield copy_node(op=OPERATORS[type(node.op)]())
            if isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitAnd | ast.BitOr):
                yield from (node.left, node.right)
        case ast.UnaryOp():
            yield node.operand
        case ast.Constant(value=bool()):
            yield copy_node(value=not node.value)
        case ast.Constant(value=int() | float()):
            yield copy_node(value=node.value + 1 if isinstance(node.value, int) else node.value * 2 or 1.0)
        case ast.Expr(value=ast.Call()) | ast.Raise():
            yield ast.Pass()
        case ast.Call(func=ast.Attribute(attr="where") | ast.Name(id="select_where")):
            yield copy_node(args=[node.args[0], node.args[2], node.args[1]])
        case ast.Call(func=ast.Name(id="abs")):
            yield node.args[0]
        case ast.Attribute(attr=name) | ast.Name(id=name) if name in NAMES:
            yield copy_node(**{"attr" if isinstance(node, ast.Attribute) else "id": NAMES[name]})


def iterate_mutants(node):
    """Mutate the tree in place. Yields each node and its replacement while that mutation is applied."""
    for field, value in ast.iter_fields(node):
        if field in ("annotation", "returns"):
            continue
        holder, keys = (value, range(len(value))) if isinstance(value, list) else (vars(node), [field])
        for key in keys:
            if isinstance(child := holder[key], ast.AST):
                for other in generate_replacements(child):
                    holder[key] = other
                    yield child, other
                holder[key] = child
                yield from iterate_mutants(child)


def iterate_labelled_mutants(module, tree):
    """Labels name the function, not the line, so that unrelated edits do not change them."""
    kinds = ast.FunctionDef | ast.ClassDef
    scopes = [node for node in ast.walk(tree) if isinstance(node, kinds)]
    label_counts = Counter()
    for node, other in iterate_mutants(tree):
        enclosing_names = [scope.name for scope in scopes if scope.lineno <= node.lineno <= scope.end_lineno]
        label = f"{'.'.join([module, *enclosing_names[-1:]])}: {ast.unparse(node)} -> {ast.unparse(other)}"
        label_counts[label] += 1
        yield label + f" #{label_counts[label]}" * (label_counts[label] > 1), node.lineno


def install_module(module, tree):
    old_names = {id(value): name for name, value in vars(module).items() if callable(value)}
    old_namespace = dict(vars(module))  # Keeps the objects alive, so that no id is reused.
    exec(compile(ast.fix_missing_locations(tree), module.__file__, "exec"), vars(module))
    for name, other in list(sys.modules.items()):
        if name.startswith(("bumpless.", "test_", "support.")):
            for key, value in list(vars(other).items()):
                if id(value) in old_names and value is old_namespace[old_names[id(value)]]:
                    setattr(other, key, getattr(module, old_names[id(value)]))


def find_first_failure(items):
    for index, item in enumerate(items):
        next_item = items[index + 1] if index + 1 < len(items) else None
        if any(report.failed for report in runtestprotocol(item, log=False, nextitem=next_item)):
            return index
    return None


def find_killing_test(module, tree, items):
    """The index of the test that fails, or None."""
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        try:
            signal.setitimer(signal.ITIMER_PROF, MUTANT_TIMEOUT_S)
            install_module(module, tree)
            os.write(writer, str(find_first_failure(items)).encode())
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader) as pipe:
        result = pipe.read()
    os.waitpid(child, 0)
    return ast.literal_eval(result or "0")  # A timeout or an import error also counts as killed.


def measure_duration(item):
    started = time.process_time()
    assert find_first_failure([item]) is None, f"{item.name} fails with no mutation"
    return time.process_time() - started


class MutationPlugin:
    def __init__(self, names, skipped_labels, killing_tests, results):
        self.names = names
        self.skipped_labels = skipped_labels
        self.killing_tests = killing_tests
        self.results = results
        self.labels, self.survivors, self.finished = set(), [], False

    def pytest_runtestloop(self, session):
        all_items = sorted(session.items, key=measure_duration)
        gc.freeze()  # Otherwise garbage collection would copy the heap in each fork.
        for name in self.names:
            items = [item for item in all_items if name not in UNIT_MODULES or name in item.path.stem]
            module = importlib.import_module(
                f"bumpless.deploy.{'control' if name == 'dwell_time' else 'safety'}.{name}"
            )
            tree = ast.parse(Path(module.__file__).read_text())
            assert find_killing_test(module, tree, items) is None, (
                f"{name} fails when it is installed unchanged"
            )
            for label, line in iterate_labelled_mutants(name, tree):
                self.labels.add(label)
                if label in self.skipped_labels:
                    continue
                items.sort(key=lambda item: item.name != self.killing_tests.get(label))
                if (index := find_killing_test(module, tree, items)) is None:
                    self.survivors.append(f"{label}  (line {line})")
                else:
                    items.insert(0, items.pop(index))  # The same test probably kills the next mutants.
                print(label, "" if index is None else items[0].name, sep="\t", file=self.results, flush=True)
        self.finished = True
        return True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("modules", nargs="*", default=MODULES)
    parser.add_argument(
        "--results", default=os.devnull, help="a file that gains each mutant and its killing test"
    )
    parser.add_argument(
        "--resume", action="store_true", help="skip the mutants that --results lists as killed"
    )
    options = parser.parse_args()
    lines = Path(__file__).with_name("guard_mutation_survivors.txt").read_text().splitlines()
    explained = {line for line in lines if line.split(":")[0].split(".")[0] in options.modules}
    with open(options.results, "a+") as results:
        results.seek(0)
        killing_tests = dict(line.split("\t") for line in results.read().splitlines())
        killed = {label for label, test_name in killing_tests.items() if test_name and options.resume}
        run = MutationPlugin(options.modules, explained | killed, killing_tests, results)
        pytest.main([*TESTS, "-q", "--tb=no", "--no-summary", "-p", "no:cacheprovider"], plugins=[run])
    if not run.finished:
        return "the run did not finish"
    stale = [f"{label}  (explained, but no such mutant)" for label in sorted(explained - run.labels)]
    print(*run.survivors, *stale, sep="\n")
    print(
        f"{len(run.labels)} mutants: {len(explained & run.labels)} explained, {len(run.survivors)} survived"
    )
    return bool(run.survivors or stale)


if __name__ == "__main__":
    sys.exit(main())
