# The string functions that compiled Rust calls. They use no register wider than SSE's.
.globl memcpy, memmove, memset, memcmp, bcmp, strlen

memmove:
    mov rax, rdi
    sub rax, rsi
    cmp rax, rdx
    jae memcpy                      # no byte is overwritten before it is read
    mov rax, rdi
2:  cmp rdx, 16
    jb 3f
    sub rdx, 16
    movups xmm0, [rsi + rdx]
    movups [rdi + rdx], xmm0
    jmp 2b
3:  sub rdx, 1
    jb 4f
    mov cl, [rsi + rdx]
    mov [rdi + rdx], cl
    jmp 3b
4:  ret

memcpy:
    mov rax, rdi
    mov rcx, rdx
    rep movsb
    ret

memset:
    mov r8, rdi
    mov eax, esi
    mov rcx, rdx
    rep stosb
    mov rax, r8
    ret

memcmp:
bcmp:
    xor eax, eax
    xor ecx, ecx
1:  lea r8, [rcx + 8]               # skips the equal words
    cmp r8, rdx
    ja 2f
    mov r9, [rdi + rcx]
    cmp r9, [rsi + rcx]
    jne 2f
    mov rcx, r8
    jmp 1b
2:  cmp rcx, rdx
    je 3f
    movzx eax, byte ptr [rdi + rcx]
    movzx r8d, byte ptr [rsi + rcx]
    inc rcx
    sub eax, r8d
    je 2b
3:  ret

strlen:
    mov rax, -1
2:  inc rax
    cmp byte ptr [rdi + rax], 0
    jne 2b
    ret
