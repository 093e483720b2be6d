/* The Linux layer's three segments, each starting on its own page. The addresses are abi.h's
 * ABI_LINUX_IMAGE and ABI_DATA, and the host refuses an image with others. */
ENTRY(layer_entry)

PHDRS {
    code PT_LOAD FLAGS(5);
    constants PT_LOAD FLAGS(4);
    globals PT_LOAD FLAGS(6);
}

SECTIONS {
    . = 0x1f003000;
    .text : { KEEP(*(.entry)) *(.text .text.*) } :code
    . = ALIGN(0x1000);
    .rodata : { *(.rodata .rodata.* .data.rel.ro .data.rel.ro.*) } :constants
    .got : { *(.got .got.plt) } :constants
    .data 0x20190000 : { *(.data .data.*) } :globals
    .bss : { *(.bss .bss.*) } :globals
    /DISCARD/ : { *(.eh_frame .eh_frame_hdr .gcc_except_table* .comment .note.* .interp) }
}
