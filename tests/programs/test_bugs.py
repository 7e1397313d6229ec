import os
import re
import signal
import sys
from pathlib import Path

import psutil
import pytest

import nbgpu
from nbgpu.cli import main

BUGS = Path(__file__).with_name("bugs.cu")
HOST_BUGS = {
    "long_copy": r"cudaMemcpy writes 404 bytes, but its destination has 400.*allocated at bugs.cu.*never reads it",
    "long_symbol": r"cudaMemcpyToSymbol writes 20 bytes, but its destination, `weights`, has 16",
    "long_heap": r"cudaMemcpy writes 40 bytes from byte 4, but its destination has 40 on the host",
    "long_local": r"cudaMemcpy writes 44 bytes, but its destination, `small`, has 40 on the host",
    "long_global": r"cudaMemcpy reads 44 bytes, but its source, `global_array`, has 40 on the host",
    "direction": r"cudaMemcpy is told cudaMemcpyHostToDevice.*the direction is cudaMemcpyDeviceToHost",
    "host_pointer": r"scale is given a host pointer for `x`",
    "device_pointer": r"host code uses a pointer to device memory",
    "failed_launch": r"scale does not launch: .* 2000 threads.*never reads it",
    "double_free": r"cudaFree frees memory that is already free.*freed at bugs.cu",
    "use_after_free": r"scale is given freed memory for `x`.*freed at bugs.cu",
    "null": r"host code uses a null pointer",
    "recursion": r"host code overflows its stack",
    "assertion": r"the program aborts",
}
KERNEL_BUGS = {
    "overrun": (nbgpu.OutOfBounds, r"scale reads x\[100\], but x has 100 elements.*launched from bugs.cu"),
    "late_overrun": (nbgpu.OutOfBounds, r"scale reads x\[100\], but x has 100 elements"),
    "overrun_inside": (nbgpu.OutOfBounds, r"scale reads x\[\d+\].*thread \(50, 0, 0\)"),
    "uninitialized": (nbgpu.UninitializedRead, r"scale reads x\[0\].*fill it with cudaMemset"),
    "off_surface": (nbgpu.DeviceAssert, r"paint fails assert\(is_inside_the_surface\).*thread \(5, 0, 0\)"),
    "race": (nbgpu.DataRace, r"reverse has a race on tile\[\d\]\[\d\]"),
    "waits_for_host": (nbgpu.Deadlock, r"wait_for can never finish.*If it waits for the host, it needs a GPU"),
}
RACES = {  # Each with what marks its line.
    "early_managed": (r"the host has a race on x\[0\] with a launch of scale.*launched from bugs.cu", "early_managed"),
    "early_pinned": (r"the host has a race on pinned memory with a copy.*queued at bugs.cu", "early_pinned"),
    "two_streams": (r"a copy has a race on x\[60\] with a launch of scale on another stream", "two_streams"),
    "non_blocking_streams": (r"scale has a race on x\[0\] with a fill on another stream.*cudaMemset", "overrun"),
    "captured_streams": (r"scale has a race on x\[0\] with a launch of scale on another stream", "overrun"),
    "wrong_wait_streams": (r"the host has a race on x\[\d+\] with a launch of scale", "wrong_wait_streams"),
    "early_refill_streams": (r"the host has a race on pinned memory.*the host writes it", "early_refill_streams"),
}


def line_of(bug):
    lines = enumerate(BUGS.read_text().splitlines(), 1)
    return next(number for number, text in lines if bug in text.partition("  // ")[2].split(", "))


@pytest.mark.parametrize("bug", HOST_BUGS)
def test_a_host_bug_is_named_by_its_line(checking_device, capsys, bug):
    with pytest.raises(nbgpu.HostFault, match=f"(?s)^{HOST_BUGS[bug]}") as caught:
        nbgpu.run(BUGS, args=[bug])
    assert caught.value.line == line_of(bug)
    assert str(caught.value).splitlines()[1].startswith(f"  bugs.cu, line {line_of(bug)}:")
    assert capsys.readouterr().out == "started\n"


@pytest.mark.parametrize("bug", KERNEL_BUGS)
def test_a_kernels_bug_is_named_in_its_own_words(checking_device, bug):
    kind, pattern = KERNEL_BUGS[bug]
    with pytest.raises(kind, match=f"(?s)^{pattern}") as caught:
        nbgpu.run(BUGS, args=[bug], device=None if kind is nbgpu.OutOfBounds else "sim")
    assert caught.value.line == line_of(bug)


def test_a_kernels_fault_has_its_variables_after_the_program_has_ended(checking_device):
    with pytest.raises(nbgpu.OutOfBounds) as caught:
        nbgpu.run(BUGS, args=["overrun"])
    assert caught.value.locals["count"] == 128
    assert [write.thread for write in nbgpu.debug(caught.value).writes("x", 7)] == [(7, 0, 0)]


def test_a_gpu_warns_of_a_race_in_a_first_launch(gpu):
    with pytest.warns(nbgpu.KernelWarning, match=r"(?s)reverse has a race.*launched from bugs.cu") as caught:
        nbgpu.run(BUGS, args=["race"])
    assert caught[0].message.line == line_of("race")


def test_an_error_that_the_program_reads_is_only_a_warning(checking_device):
    with pytest.warns(nbgpu.KernelWarning, match="writes 404 bytes") as caught:
        assert nbgpu.run(BUGS, args="read_error").returncode == 1
    assert caught[0].message.line == line_of("read_error")


@pytest.mark.parametrize("bug", RACES)
def test_the_simulator_finds_a_missing_wait(simulator, bug):
    pattern, marked = RACES[bug]
    with pytest.raises(nbgpu.DataRace, match=f"(?s)^{pattern}") as caught:
        nbgpu.run(BUGS, args=[bug])
    assert caught.value.line == line_of(marked)
    if bug.endswith("streams"):
        assert nbgpu.run(BUGS, args=[bug, "fixed"]).returncode == 0


def test_wrong_calls_get_the_codes_that_nvidias_runtime_gives(checking_device):
    program = BUGS.with_name("error_codes.cu")
    with pytest.warns(nbgpu.KernelWarning) as caught:
        assert nbgpu.run(program).stdout == program.with_suffix(".txt").read_text()
    assert any("but goes from the device to the host" in str(item.message) for item in caught)


def test_output_is_live_and_an_interrupt_ends_the_program(checking_device, monkeypatch):
    children = set(psutil.Process().children(recursive=True))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(sys.stdout, "write", lambda text: os.kill(os.getpid(), signal.SIGINT))
        nbgpu.run(BUGS, args=["endless"])
    assert set(psutil.Process().children(recursive=True)) <= children


def test_the_command_fails_on_a_fault_in_a_file_as_an_editor_may_save_it(tmp_path, capsys):
    (path := tmp_path / "größe.cpp").write_text(BUGS.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert (
        main(["run", str(path), "-x", "cu", "-O2", "-Xcompiler", "-DUNUSED", "--device", "sim", "--", "overrun"]) == 1
    )
    report = rf"OutOfBounds: scale reads .*größe.cpp, line {line_of('overrun')}:.*launched from größe.cpp[^\n]*<<<"
    assert re.match(report, capsys.readouterr().err, re.DOTALL)
