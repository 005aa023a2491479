"""Memory that peers may access: the regions that a user has mapped, and the remote keys to them.

For a put, get or atomic, the target maps a region (`ucp_mem_map`), packs a remote key, and passes the key and the
address to the initiator by any means. An access then takes one of two ways:

- A transport reaches the memory itself, as shared memory and RDMA do. The packed key holds a key for each memory
  domain that can do so, and the target's worker takes no part.
- UCP emulates the access with frames. The target's worker looks the address up in its context's `RegionTable`, and
  refuses any access that is not wholly inside a region which allows it. libucp makes no such check.

A rendezvous also opens a buffer to its peer, but only for one message. It uses a `Registration`, which registers the
buffer with the lanes' interfaces and does not enter the table.

A region holds its buffer, so the memory stays valid for as long as peers can reach it. A region that the program does
not unmap is unmapped once the program can reach neither its `Memory` object nor its bytes.

Read `rkey` for the key's format and for registration, then `regions` for the table. `kept` and `holders` decide whether
the program still holds a buffer. The user's `Memory` is in `core`, and the operations are in `rma`.
"""
