"""Kernels that a program schedules by hand: their roles run side by side, and meet at real mbarriers.

The block is cut into *crews*, runs of whole warps (`choosing`). Each gets a kernel of its own, with just
the statements that its threads reach (`splitting`), which the usual passes lower. `ordering` places their
barriers, `loads` starts their copies, and `joining` turns their signals into instructions and puts them
into one block. Any step may decline, and the roles are then emulated.
"""
