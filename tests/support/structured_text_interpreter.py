"""Runs a function block as blark parses it, with the strict types of IEC 61131-3."""

import math
import operator

import blark
import numpy as np
from blark import transform as st

INTEGERS = {"INT": np.int16, "UINT": np.uint16, "DINT": np.int32, "UDINT": np.uint32}
TYPES = {**INTEGERS, "BOOL": np.bool_, "REAL": np.float32, "LREAL": np.float64}
OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "<": operator.lt, ">": operator.gt}
OPERATORS |= {"AND": operator.and_, "OR": operator.or_, "MOD": np.fmod}


class FunctionBlock:
    def __init__(self, source):
        (block,) = blark.parse_source_code(source).transform().items
        self._body, self.types, self.values = block.body, {}, {}
        for item in (item for section in block.declarations for item in section.items):
            name, data_type = str(item.variables[0].variable.name), TYPES[str(item.init.spec.type)]
            assert name.lower() not in map(str.lower, self.types)
            initializer = getattr(item.init, "value", None)
            self.types[name], self.values[name] = (
                data_type,
                data_type(self._evaluate_expression(initializer) if initializer else 0),
            )

    def __call__(self, **inputs):
        self.values |= {name: self.types[name](value) for name, value in inputs.items()}
        with np.errstate(over="raise"):
            self._execute_statements(self._body)
        return self.values

    def _execute_statements(self, body):
        for statement in body.statements:
            if isinstance(statement, st.AssignmentStatement):
                name, value = (
                    str(statement.variables[0].name),
                    self._evaluate_expression(statement.expression),
                )
                assert type(value) in (self.types[name], int, float), f"{name} is given a {type(value)}"
                self.values[name] = self.types[name](value)
            elif self._evaluate_expression(statement.if_expression):
                self._execute_statements(statement.statements)
            elif statement.else_clause:
                self._execute_statements(statement.else_clause.statements)

    def _evaluate_expression(self, node):
        match node:
            case st.SimpleVariable():
                return self.values[str(node.name)]
            case st.Boolean():
                return np.bool_(node.value == "TRUE")
            case st.Integer() | st.Real():
                return (int if isinstance(node, st.Integer) else float)(node.value)
            case st.ParenthesizedExpression():
                return self._evaluate_expression(node.expr)
            case st.UnaryOperation():
                return {"NOT": operator.invert, "-": operator.neg}[str(node.op)](
                    self._evaluate_expression(node.expr)
                )
            case st.BinaryOperation():
                left, right = self._evaluate_expression(node.left), self._evaluate_expression(node.right)
                assert type(left) is type(right) or {type(left), type(right)} & {int, float}
                if node.op == "/":
                    return left // right if isinstance(left, np.integer) else left / right
                return OPERATORS[str(node.op)](left, right)
            case st.FunctionCall():
                return self._call_function(
                    str(node.name.name),
                    *(self._evaluate_expression(parameter.value) for parameter in node.parameters),
                )
        raise NotImplementedError(node)

    def _call_function(self, name, *arguments):
        if name == "ABS":
            return abs(arguments[0])
        if name == "SEL":
            assert type(arguments[0]) is np.bool_
            return np.float32(arguments[2] if arguments[0] else arguments[1])
        if name == "LIMIT":
            return np.clip(arguments[1], arguments[0], arguments[2])
        source, target = name.split("_TO_")
        assert type(arguments[0]) is TYPES[source]
        # Through a Python integer, so that a value which does not fit raises.
        return TYPES[target](math.floor(arguments[0] + 0.5) if target in INTEGERS else arguments[0])
