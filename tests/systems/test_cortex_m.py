"""Exported C on QEMU's Cortex-M4 with a single-precision FPU, with no operating system and no heap."""

import subprocess

import numpy as np
import pytest

from c_programs import compile_c, export_c
from longrein_policy.heads import BoxHead
from longrein_policy.inputs import Input
from policies import every_part, random_policy
from systems.needs import needs

machine = needs(
    apt={"arm-none-eabi-gcc": "gcc-arm-none-eabi libnewlib-arm-none-eabi", "qemu-system-arm": "qemu-system-arm"}
)

CORTEX_M4 = ["-mcpu=cortex-m4", "-mthumb", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16", "-O2", "--specs=nano.specs"]
# It links no system calls, so any use of the heap would fail to link. It talks to QEMU by semihosting.
FIRMWARE = r"""
#include <stdint.h>
#include "policy.h"

#define STACK_TOP ((volatile uint32_t *)0x20100000)
#define STACK_WORDS 16384
#define UNUSED 0xA5A5A5A5u

static void host(uintptr_t request, uintptr_t argument) {
    __asm__ volatile("mov r0, %0\n mov r1, %1\n bkpt 0xAB" : : "r"(request), "r"(argument) : "r0", "r1", "memory");
}

static void print(uint32_t number) {
    char text[10] = "00000000\n";
    for (int i = 7; i >= 0; i--, number >>= 4) text[i] = "0123456789abcdef"[number & 15];
    host(4, (uintptr_t)text);
}

static void fault(void) {
    host(0x18, 0);
}

void start(void) {
    *(volatile uint32_t *)0xE000ED88 = 0xF00000; /* Turns the FPU on. */
    volatile uint32_t *word = STACK_TOP - STACK_WORDS;
    for (int i = 0; i < STACK_WORDS - 32; i++) word[i] = UNUSED;
    print((uint32_t)policy_self_test());
    while (*word == UNUSED) word++;
    print(4 * (uint32_t)(STACK_TOP - word));
    host(0x18, 0x20026);
}

__attribute__((section(".vectors"), used)) static const struct {
    volatile uint32_t *stack;
    void (*handlers[3])(void);
} vectors = {STACK_TOP, {start, fault, fault}};
"""
LAYOUT = """
SECTIONS {
    .text 0 : { KEEP(*(.vectors)) *(.text*) *(.rodata*) }
    .ARM.exidx : { *(.ARM.exidx*) }
    .data 0x20000000 : { *(.data*) }
    .bss : { *(.bss*) }
}
"""
LEGS = BoxHead("rescale", -np.ones(12), np.ones(12))
POLICIES = {
    "17-64-64-6": random_policy,
    "5 frames of 45, 128-128-12": lambda: random_policy((Input((45,)),), (128, 128), LEGS, history=5),
    "48-512-256-128-12": lambda: random_policy((Input((48,)),), (512, 256, 128), LEGS),
    "every layer": every_part,
}


def run_firmware(source):
    """The self-test's result, and the bytes of flash and of RAM that the whole firmware takes."""
    folder, image = source.parent, source.with_name("firmware.elf")
    (folder / "main.c").write_text(FIRMWARE)
    (folder / "layout.ld").write_text(LAYOUT)
    linking = ["-nostartfiles", "-T", folder / "layout.ld", "-Wl,--gc-sections,--entry=start", "-lm"]
    compile_c("arm-none-eabi-gcc", *CORTEX_M4, folder / "main.c", source, *linking, "-o", image)
    board = ["qemu-system-arm", "-M", "mps2-an386", "-display", "none", "-semihosting", "-kernel", image]
    printed = subprocess.run(board, capture_output=True, text=True, timeout=60, check=True).stderr
    result, stack = (int(line, 16) for line in printed.splitlines() if "warning" not in line)
    code, data, zeroed = map(int, subprocess.check_output(["arm-none-eabi-size", image]).splitlines()[1].split()[:3])
    return result, code + data, data + zeroed + stack


@pytest.mark.parametrize("name", POLICIES)
def test_the_self_test_passes_on_a_cortex_m4(name, tmp_path, capsys):
    result, flash, ram = run_firmware(export_c(POLICIES[name](), tmp_path))
    with capsys.disabled():
        print(f"\nCortex-M4, {name}: {flash:,} bytes of flash, {ram:,} of RAM")
    assert result == 0
    assert ram < 8192


def test_the_self_test_fails_there_on_wrong_arithmetic(tmp_path):
    source = export_c(random_policy(), tmp_path)
    source.write_text(source.read_text().replace("m / (2.0f + m)", "m / (2.1f + m)"))
    assert run_firmware(source)[0] == 3
