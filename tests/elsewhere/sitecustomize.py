"""On PYTHONPATH, this takes from every Python process what macOS or Windows lacks. ELSEWHERE says which.

It shows that pyucp has a way round each facility. It is not those systems: the sockets are still Linux's.
"""

import asyncio  # noqa: F401 (libraries look at the real system first)
import contextlib
import os
import select
import selectors
import shutil  # noqa: F401
import signal
import socket
import subprocess
import sys
import sysconfig

import click  # noqa: F401
import psutil

NOT_ON_MACOS = {
    select: "epoll",
    os: "eventfd memfd_create sched_getaffinity sched_setaffinity pidfd_open pipe2 O_PATH",
    socket: "TCP_KEEPIDLE TCP_CORK TCP_QUICKACK TCP_USER_TIMEOUT SOCK_NONBLOCK SO_PEERCRED MSG_MORE MSG_NOSIGNAL",
}
NOT_ON_WINDOWS = {
    select: "poll",
    os: "fork register_at_fork killpg setsid getuid geteuid readv writev pread O_NONBLOCK O_CLOEXEC sched_yield",
    socket: "MSG_DONTWAIT",
    signal: "SIGKILL SIGHUP SIGUSR1 SIGUSR2 SIGALRM SIGCHLD SIGPIPE alarm setitimer pthread_kill pthread_sigmask",
    selectors: "PollSelector",
}


def absent(self):
    raise AttributeError("not on Windows")


def hide_proc_and_sys(event, arguments):
    if event in ("open", "os.listdir", "os.scandir") and str(arguments[0]).startswith(("/proc", "/sys", "/dev/shm")):
        frame = sys._getframe(1)
        while frame is not None and "psutil" not in frame.f_code.co_filename:  # it has other ways on those systems
            frame = frame.f_back
        if frame is None:
            raise FileNotFoundError(2, "No such file or directory", str(arguments[0]))


def pretend(platform):
    sysconfig.get_config_vars()
    for lacking in [NOT_ON_MACOS] + [NOT_ON_WINDOWS] * (platform == "win32"):
        for module, names in lacking.items():
            for name in names.split():
                with contextlib.suppress(AttributeError):
                    delattr(module, name)
    selectors.DefaultSelector = getattr(selectors, "PollSelector", selectors.SelectSelector)
    del selectors.EpollSelector
    if platform == "win32":
        socket.socket.sendmsg = socket.socket.recvmsg = socket.socket.recvmsg_into = property(absent)
        sys.modules.update(dict.fromkeys(("fcntl", "resource", "termios", "pwd")))
        subprocess.CREATE_NEW_PROCESS_GROUP = 0
        subprocess._PopenSelector = selectors.SelectSelector
        # Windows has one way to end a process, and it cannot be caught.
        os.kill = lambda pid, number, kill=os.kill: kill(pid, number and 9)
        psutil.Process.kill = psutil.Process.terminate
    sys.addaudithook(hide_proc_and_sys)
    sys.platform = platform


pretend(os.environ["ELSEWHERE"])
