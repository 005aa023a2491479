"""Packet captures in, UCP messages out.

files -> segments -> streams -> framing -> messages, each a step up the stack; `decoder` joins them.
"""
