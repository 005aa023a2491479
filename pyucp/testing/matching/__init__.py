"""This package checks an implementation of tag matching against a model, and reduces a failure to a few steps.

The rules of matching are short (rules 14 to 31 of docs/semantics.md), but a fast matcher has hash tables and several
protocols, and goes wrong only on particular sequences of calls. The way to find such a sequence is to try many, with an
oracle that knows the right answer to each.

The oracle is the *model*, which is two lists searched from the front. The implementation under test is a *backend*: one
sender and one receiver behind eight methods. A *program* is a list of steps, such as sends, receives, probes and
cancels (`pyucp.testing.steps`). The *checker* runs a program on the backend and the model together, and raises
`MatchingError` where they disagree. Hypothesis makes up programs until one fails, and that program is then shrunk by
deleting and simplifying its steps.

pyucp itself is a backend, simulated or over a real transport. So is the C library (`pyucp.testing.libucp`), which is
how the model is known to describe UCP.

Read the modules in this order:

    model       the reference
    contract    what a backend must provide
    checker     runs one program, and compares
    machine     the Hypothesis state machine that makes up programs
    shrinking   makes a failing program short
    backends    pyucp as a backend
"""
