#![cfg(test)]

use fastrand::Rng;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use switch::plugin::{Instruction, Map, MapReads as Lookups, Program, Shape, interpreter, kernel};

fn op(opcode: u8, to: u8, from: u8, offset: i16, immediate: i32) -> Instruction {
    Instruction { opcode, registers: from << 4 | to, offset, immediate }
}

fn pick<T: Copy>(rng: &mut Rng, items: &[T]) -> T {
    items[rng.usize(..items.len())]
}

/// Arithmetic, jumps and accesses to the stack, whose result depends on every register.
fn valid_code(rng: &mut Rng) -> Vec<Instruction> {
    let number = |rng: &mut Rng| {
        let any = rng.i32(..);
        pick(rng, &[any, any, 0, 1, -1, 31, 32, 63, i32::MIN, i32::MAX])
    };
    let mut code: Vec<_> = (0..6)
        .flat_map(|to| [op(0x18, to, 0, 0, number(rng)), op(0, 0, 0, 0, number(rng))])
        .collect();
    code.push(op(0x7b, 10, 1, -8, 0));
    for _ in 0..24 {
        let (to, from, class, immediate) =
            (rng.u8(..6), rng.u8(..6), pick(rng, &[4, 7]), number(rng));
        let (width, size) = pick(rng, &[(0x00, 4), (0x08, 2), (0x10, 1), (0x18, 8)]);
        let (operation, place) =
            (pick(rng, &[0, 1, 2, 3, 4, 5, 6, 7, 9, 10, 11, 12]), -size * rng.i16(1..=8 / size));
        let condition = pick(rng, &[1, 2, 3, 4, 5, 6, 7, 10, 11, 12, 13]) << 4 | pick(rng, &[5, 6]);
        code.extend(match rng.u8(..10) {
            0 | 1 => vec![op(operation << 4 | 8 | class, to, from, 0, 0)],
            2 if matches!(operation, 3 | 6 | 7 | 9 | 12) => {
                vec![op(operation << 4 | class, to, 0, 0, rng.i32(1..32))]
            }
            2 => vec![op(operation << 4 | class, to, 0, 0, immediate)],
            3 => vec![
                op(0x80 | class, to, 0, 0, 0),
                op(pick(rng, &[0xd4, 0xdc]), from, 0, 0, pick(rng, &[16, 32, 64])),
            ],
            4 => vec![op(condition, to, 0, 1, immediate), op(0xa7, from, 0, 0, 0x55)],
            5 => vec![op(condition | 8, to, from, 1, 0), op(0x07, to, 0, 0, 3)],
            6 => vec![op(0x63 | width, 10, from, place, 0)],
            7 => vec![op(0x62 | width, 10, 0, place, immediate)],
            8 => vec![op(0x61 | width, to, 10, place, 0)],
            _ => vec![op(
                pick(rng, &[0xc3, 0xdb]),
                10,
                from,
                -8,
                pick(rng, &[0, 1, 0x40, 0x51, 0xa1, 0xe1, 0xf1]),
            )],
        });
    }
    code.push(op(0x79, 6, 10, -8, 0));
    code.extend((1..7).flat_map(|from| [op(0x27, 0, 0, 0, 1_000_003), op(0x0f, 0, from, 0, 0)]));
    code.extend([
        op(0xbf, 1, 0, 0, 0),
        op(0x77, 1, 0, 0, 32),
        op(0xaf, 0, 1, 0, 0),
        op(0x95, 0, 0, 0, 0),
    ]);
    code
}

#[test]
fn it_computes_what_the_kernel_does() {
    if !nix::unistd::geteuid().is_root() {
        return eprintln!("skipped: only root may load a program into the kernel");
    }
    let mut rng = Rng::with_seed(1);
    for _ in 0..2000 {
        let program = Program { code: valid_code(&mut rng), maps: Vec::new() };
        let expected = kernel::Loaded::new(&program).unwrap().try_on(&[0; 64]).unwrap();
        let result = run(&program.code, &[], &mut [0; 64], 0);
        assert_eq!(result.map(|result| result as u32), Some(expected), "{:x?}", program.code);
    }
}

fn run(code: &[Instruction], maps: &[Arc<Map>], packet: &mut [u8], meta: usize) -> Option<u64> {
    interpreter::run(code, maps, packet, meta, 0, &mut Lookups::default())
}

fn map(kind: u32, key_size: usize) -> Map {
    let [name, key_type, value_type] = [const { String::new() }; 3];
    Map::new(Shape {
        name,
        kind,
        key_size,
        value_size: 12,
        max_entries: 64,
        key_type,
        value_type,
        initial: Vec::new(),
    })
}

#[test]
fn unverified_code_ends_and_keeps_to_its_memory() {
    let (mut rng, maps, mut finished) = (Rng::with_seed(2), [Arc::new(map(2, 4))], 0);
    let opcodes = [0x18, 0x85, 0x95, 0x61, 0x79, 0x7b, 0x73, 0xdb, 0x07, 0xbf, 0x67, 0x55];
    for _ in 0..30_000 {
        let any = |_| {
            let (opcode, immediate) =
                ([rng.u8(..), pick(&mut rng, &opcodes)], [rng.i32(..), rng.i32(-1..6), 56]);
            let [to, from] = [(); 2].map(|()| pick(&mut rng, &[0, 0, 1, 1, 2, 10, 15]));
            op(opcode[rng.usize(..8).min(1)], to, from, rng.i16(-9..9), pick(&mut rng, &immediate))
        };
        let (code, mut bytes): (Vec<_>, _) = ((0..12).map(any).collect(), [7; 96]);
        finished += usize::from(run(&code, &maps, &mut bytes[16..80], 8).is_some());
        assert!(bytes[..16] == [7; 16] && bytes[80..] == [7; 16]);
    }
    assert!(finished > 1000);
    let exit = op(0x95, 0, 0, 0, 0);
    let read_end = |offset| [op(0x61, 1, 1, 4, 0), op(0x71, 0, 1, offset, 0), exit];
    assert_eq!(run(&read_end(-1), &[], &mut [7; 9], 0), Some(7));
    for bad in [&read_end(0)[..], &[op(0x71, 0, 10, 0, 0), exit], &[op(0x05, 0, 0, -1, 0)]] {
        assert_eq!(run(bad, &[], &mut [7; 9], 0), None);
    }
}

#[test]
fn the_longest_prefix_is_found_through_edits() {
    let (mut rng, mut map, mut model) = (Rng::with_seed(3), map(11, 20), Vec::<(u32, u128)>::new());
    let key =
        |(len, address): (u32, u128)| [&len.to_le_bytes()[..], &address.to_be_bytes()].concat();
    let cut = |len: u32, address: u128| address & !u128::MAX.unbounded_shr(len);
    // The addresses below differ only in their first and last bytes.
    let value =
        |(len, address): (u32, u128)| [len as u8, (address >> 120) as u8, address as u8].repeat(4);
    for _ in 0..5000 {
        let [len, address] = [pick(&mut rng, &[0, 1, 3, 127, 128]), rng.u128(..) & (7 << 125 | 1)];
        let prefix = (len as u32, cut(len as u32, address));
        let was_there = model.extract_if(.., |other| *other == prefix).count() == 1;
        if rng.bool() {
            map.set(&key((prefix.0, address)), &value(prefix)).unwrap();
            model.push(prefix);
        } else {
            assert_eq!(map.remove(&key(prefix)).is_ok(), was_there);
        }
        let address = rng.u128(..) & (7 << 125 | 1);
        let expected = model.iter().filter(|(len, start)| cut(*len, address) == *start).max();
        let found = map.find(&key((128, address))).and_then(|entry| map.value(entry));
        let found = found.map(|words| words[0].load(Relaxed).to_le_bytes().to_vec());
        assert_eq!(found, expected.map(|&prefix| value(prefix)[..8].to_vec()));
    }
}
