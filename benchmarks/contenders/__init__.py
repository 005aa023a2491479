"""Who is measured. A new contender is one small class, and its name here."""

from benchmarks.contenders.bare_socket import BareSocket
from benchmarks.contenders.pyucp_tags import PyucpTags
from benchmarks.contenders.stock_perftest import StockPerftest

CONTENDERS = {contender.name: contender for contender in (PyucpTags, BareSocket, StockPerftest)}
SUBJECT = PyucpTags.name  # the ratios compare this one with each of the others
