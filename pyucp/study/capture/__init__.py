"""Decodes a packet capture of UCX's tcp traffic into UCP messages. The peers may be libucp or pyucp.

Each module undoes one layer, and `decoder` joins them:

    files       a pcap or pcapng file       -> packets
    segments    a packet                    -> its TCP segment
    streams     segments in any order       -> the bytes of one direction, in order
    framing     those bytes                 -> frames, and the connection manager's messages
    messages    a frame                     -> its name and fields
    output      messages                    -> text, JSON Lines or a trace

The capture is read once, as a stream, so it may be larger than memory or still being written. The user's data is
counted but never shown.

A capture is often imperfect: it starts late, drops packets, or keeps only the start of each. Bytes that were sent but
not captured are counted as missing, and captured bytes that cannot be explained as unknown. Decoding then resumes at
the next place that can be recognised, and the summary says what was lost.

Read `decoder`, and then the modules in the order above. `addresses` describes the worker addresses and remote keys that
some frames carry.
"""
