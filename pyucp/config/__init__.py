"""Settings: what they are, how their values are spelt, and where they are read from (`ucp_config_read`).

A context reads its settings once, into a frozen `Settings`, which every layer below it is handed. A setting that libucp
has too keeps its `UCX_` name and its syntax, and one of pyucp's own begins with `PYUCP_`. The `config` argument
overrides the environment, which overrides the `ucx.conf` files, which override the defaults.

A site often sets UCX's variables for every program that it runs. So whatever libucp starts with must not stop pyucp:
a variable that only libucp has is passed over in silence, and a faulty value that libucp accepts is *mended* to the
nearest valid one, with a warning. A name that nobody knows is probably a typing mistake, and gets a suggestion. Each
value remembers where it came from, so that a message can point there.

Reading order:

1. `settings.py` defines every setting, with its default and its help.
2. `syntax.py` parses sizes, times and the like, and `allowlist.py` parses lists such as `UCX_TLS`.
3. `reading.py` gathers the values and warns of mistakes. `conf_file.py` reads one file for it.
4. `ucx_names.py` lists the variables and transports that real UCX knows.
"""
