"""The intermediate representation that every layer shares."""

from zellige.ir.expr import Buffer, Const, Expr, Load, Op, Region, Scope, Sum, Var, static
from zellige.ir.stmt import Block, Call, For, Func, If, Jump, Kernel, Let, Parallel, Role, Stmt, Store, While
