/* The configuration of libc++, which its own build system would generate. Every C++ file is
 * compiled with this file included first, whether it is a stage's or the library's. */
#ifndef EDGECTL_CXX_CONFIG_H
#define EDGECTL_CXX_CONFIG_H

#define _LIBCPP_ABI_VERSION 1
#define _LIBCPP_ABI_NAMESPACE __1
#define _LIBCPP_DISABLE_VISIBILITY_ANNOTATIONS
#define _LIBCXXABI_DISABLE_VISIBILITY_ANNOTATIONS
#define _LIBCPP_PSTL_BACKEND_SERIAL

#define _LIBCPP_HAS_FILESYSTEM 1 /* for std::filesystem::path, and for code that tries a file */
#define _LIBCPP_HAS_LOCALIZATION 1
#define _LIBCPP_HAS_MONOTONIC_CLOCK 1
#define _LIBCPP_HAS_MUSL_LIBC 1
#define _LIBCPP_HAS_RANDOM_DEVICE 1
#define _LIBCPP_HAS_TERMINAL 0
#define _LIBCPP_HAS_THREADS 1 /* for std::mutex; starting a thread throws */
#define _LIBCPP_HAS_TIME_ZONE_DATABASE 0
#define _LIBCPP_HAS_UNICODE 1
#define _LIBCPP_HAS_VENDOR_AVAILABILITY_ANNOTATIONS 0
#define _LIBCPP_HAS_WIDE_CHARACTERS 1

/* With --sanitize, the library checks its preconditions too, such as a vector's bounds. */
#if __has_feature(undefined_behavior_sanitizer)
#define _LIBCPP_HARDENING_MODE_DEFAULT _LIBCPP_HARDENING_MODE_EXTENSIVE
#else
#define _LIBCPP_HARDENING_MODE_DEFAULT _LIBCPP_HARDENING_MODE_NONE
#endif
#define _LIBCPP_ASSERTION_SEMANTIC_DEFAULT _LIBCPP_ASSERTION_SEMANTIC_ENFORCE

#endif
