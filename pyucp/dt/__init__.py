"""Datatypes: how a user's buffer is presented to the protocols as a sequence of bytes (`ucp/dt`).

UCP sends bytes and knows no element types. In libucp the caller names a datatype (contiguous, IOV or generic) and may
name a memory type. In pyucp both follow from the Python object: `buffers.iterate` checks the object and returns a
datatype iterator over it. Protocols use only that iterator, which has a length and is read and written by slicing.

    buffer                                  iterator          reading a slice
    bytes, bytearray, C-contiguous array    memoryview        gives a view, with no copy
    array of any other layout               Strided           packs the elements in C order
    view of some fields of a record array   Fields            packs them, with zeros for the fields left out
    list or tuple of buffers                Iov               joins the parts of the entries
    object with pack() and unpack()         Generic           calls the user's pack()
    array in GPU memory                     DeviceMemory      copies from the device

The iterator's class is part of the key by which a protocol is selected. Only a `memoryview` is host memory that a
transport can use in place; the other kinds are packed a fragment at a time.

Packing and unpacking can fail in a user's code or on a device. A failed read raises `PackFailed`, and the sending
protocol ends the request. A failed write raises nothing, because the rest of the message must still be consumed; the
iterator keeps the error, and `iterator.finish` reports it when the request ends.

A buffer is refused at the call if its bytes alone would give a wrong result: one that holds pointers or has a mask or a
unit, and a receive buffer that overlaps itself. numpy is slow to import, so the modules that need it are imported only
when a buffer calls for them.

Read `iterator` and `buffers` first, then `iov`, `generic` and `memory_types`, which mirror libucp. `arrays`, `strided`
and `records` handle numpy's layouts, `dlpack` and `cuda` other libraries' tensors, and `refusals` and `overlap` hold
the checks.
"""
