#![cfg(test)]

use mma::abi::{DATA, DATA_END, IMAGE, IMAGE_END, PAGE};
use pool::{Image, ImageError, Layout};

const HEADERS: usize = 64 + 4 * 56;
const FILE_SIZE: usize = 2 * PAGE;

#[derive(Clone, Copy)]
struct Segment {
    flags: u32,
    address: usize,
    in_file: usize,
    in_memory: usize,
}

const CODE: Segment = Segment { flags: 5, address: IMAGE, in_file: 100, in_memory: 100 };
const CONSTANTS: Segment = Segment { flags: 4, address: IMAGE + PAGE, ..CODE };
const GLOBALS: Segment = Segment { flags: 6, address: DATA, in_memory: DATA_END - DATA, ..CODE };

fn parse(file: &[u8]) -> Result<Image, ImageError> {
    Image::parse(file, "x86_64", Layout::Stages)
}

fn elf(segments: &[Segment]) -> Vec<u8> {
    let mut file = b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0".to_vec();
    file.extend(bytemuck::bytes_of(&[libc::ET_EXEC, libc::EM_X86_64, 1, 0]));
    file.extend(bytemuck::bytes_of(&[IMAGE, 64, 0]));
    file.extend(bytemuck::bytes_of(&[0, 0, 64, 56, segments.len() as u16, 0, 0, 0]));
    for &Segment { flags, address, in_file, in_memory } in segments {
        file.extend(bytemuck::bytes_of(&[libc::PT_LOAD, flags]));
        file.extend(bytemuck::bytes_of(&[HEADERS, address, 0, in_file, in_memory, PAGE]));
    }
    file.resize(FILE_SIZE, 0);
    file
}

#[test]
fn only_code_constants_and_globals_in_their_places_are_accepted() {
    let good = [CODE, CONSTANTS, GLOBALS];
    assert!(parse(&elf(&good)).is_ok());
    let mut bad = vec![
        vec![],
        vec![CODE, CONSTANTS],
        vec![CONSTANTS, CODE, GLOBALS],
        vec![CODE, CONSTANTS, GLOBALS, GLOBALS],
        vec![Segment { in_file: 0, ..CODE }, Segment { address: IMAGE, ..CONSTANTS }, GLOBALS],
        vec![Segment { in_file: PAGE + 1, in_memory: PAGE + 1, ..CODE }, CONSTANTS, GLOBALS],
    ];
    for (n, (segment, limit)) in good.into_iter().zip([IMAGE_END, IMAGE_END, DATA_END]).enumerate()
    {
        let changes = [
            Segment { flags: 7, ..segment },
            Segment { address: segment.address - PAGE, ..segment },
            Segment { address: segment.address + PAGE, ..segment },
            Segment { in_memory: segment.in_file - 1, ..segment },
            Segment { in_memory: limit - segment.address + 1, ..segment },
            Segment { in_memory: usize::MAX, ..segment },
            Segment { in_file: FILE_SIZE, in_memory: FILE_SIZE, ..segment },
        ];
        bad.extend(changes.map(|changed| [&good[..n], &[changed], &good[n + 1..]].concat()));
    }
    for (n, segments) in bad.iter().enumerate() {
        assert!(matches!(parse(&elf(segments)), Err(ImageError::Layout)), "case {n}");
    }
}

#[test]
fn another_processor_or_format_is_named() {
    let mut file = elf(&[CODE, CONSTANTS, GLOBALS]);
    file[18] = libc::EM_AARCH64 as u8;
    assert!(matches!(parse(&file), Err(ImageError::Processor)));
    assert!(Image::parse(&file, "aarch64", Layout::Stages).is_ok());
    file[4] = libc::ELFCLASS32;
    assert!(matches!(parse(&file), Err(ImageError::Format(_))));
}

#[test]
fn no_damage_to_the_headers_panics() {
    let mut rng = fastrand::Rng::with_seed(1);
    let good = elf(&[CODE, CONSTANTS, GLOBALS]);
    assert!((0..HEADERS + CODE.in_file).all(|len| parse(&good[..len]).is_err()));
    let mut accepted = 0;
    for _ in 0..50_000 {
        let mut file = good.clone();
        for _ in 0..rng.usize(1..4) {
            let len = 1 << rng.u8(..4);
            file[rng.usize(..HEADERS) / len * len..][..len]
                .fill([0, 0xff, rng.u8(..)][rng.usize(..3)]);
        }
        accepted += usize::from(parse(&file).is_ok());
    }
    assert!((1000..45_000).contains(&accepted));
}
