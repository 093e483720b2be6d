//! Finds what a path names, and the path of a file.

use super::{Body, DATA, FileSystem, Ino, ROOT};
use crate::files::Kind;
use crate::kernel::Kernel;
use crate::{Errno, Result, WAIT_FOR_STORE, require};
use alloc::{borrow::Cow, vec::Vec};
use linux_raw_sys::general::*;

const MAX_LINKS_FOLLOWED: usize = 40;

/// A file, and a folder that has it or had it.
#[derive(Clone, Copy)]
pub struct Place {
    pub ino: Ino,
    pub folder: Ino,
}

/// Where a path leads.
pub struct Lookup {
    pub folder: Ino,
    /// The path's last name. It is empty if the path ends in `.` or `..`, or is the root.
    pub name: Vec<u8>,
    /// `None` if the folder has nothing of that name.
    pub ino: Option<Ino>,
    pub ends_in_slash: bool,
}

impl Lookup {
    pub fn place(&self) -> Result<Place> {
        Ok(Place { ino: self.ino.ok_or(Errno::ENOENT)?, folder: self.folder })
    }
}

impl FileSystem {
    /// Follows `path` from the folder `start`. A link at its end is followed if `follows`.
    pub fn resolve(&self, start: Ino, path: &[u8], follows: bool) -> Result<Lookup> {
        require(!path.is_empty(), Errno::ENOENT)?;
        require(path.len() < PATH_MAX as usize, Errno::ENAMETOOLONG)?;
        let (mut path, mut position) = (Cow::Borrowed(path), 0);
        let (mut folder, mut links_followed) = (start, 0);
        loop {
            if position == 0 && path.starts_with(b"/") {
                folder = ROOT;
            }
            require(self.attributes(folder).is(S_IFDIR), Errno::ENOTDIR)?;
            position += path[position..].iter().take_while(|&&byte| byte == b'/').count();
            let name = path[position..].split(|&byte| byte == b'/').next().unwrap_or_default();
            require(name.len() <= NAME_MAX as usize, Errno::ENAMETOOLONG)?;
            position += name.len();
            let rest = &path[position..];
            let (is_last, ends_in_slash) = (rest.iter().all(|&it| it == b'/'), !rest.is_empty());
            let (name, ino) = match name {
                b"" | b"." => (&[][..], Some(folder)),
                b".." => (&[][..], Some(self.parent(folder))),
                _ if folder == DATA && !self.volume.is_mounted => return Err(WAIT_FOR_STORE),
                name => (name, self.child(folder, name)),
            };
            let attributes = ino.map(|ino| (ino, self.attributes(ino)));
            match attributes {
                Some((link, it)) if it.is(S_IFLNK) && (follows || !is_last || ends_in_slash) => {
                    if let (Some(&Body::Nameless(ino)), false) = (self.body(link), ends_in_slash) {
                        return Ok(Lookup {
                            folder,
                            name: name.into(),
                            ino: Some(ino),
                            ends_in_slash,
                        });
                    }
                    links_followed += 1;
                    require(links_followed <= MAX_LINKS_FOLLOWED, Errno::ELOOP)?;
                    require(it.size > 0, Errno::ENOENT)?;
                    (path, position) = ([self.contents(link), rest].concat().into(), 0);
                }
                Some((_, it)) if ends_in_slash && !it.is(S_IFDIR) => return Err(Errno::ENOTDIR),
                _ if is_last => {
                    return Ok(Lookup { folder, name: name.into(), ino, ends_in_slash });
                }
                _ => folder = ino.ok_or(Errno::ENOENT)?,
            }
        }
    }

    /// The absolute path of a file. One that has been removed gets a name that says so.
    pub fn path_of(&self, Place { mut ino, mut folder }: Place) -> Vec<u8> {
        if self.attributes(ino).is(S_IFDIR) {
            folder = self.parent(ino);
        }
        let mut names = Vec::new();
        while ino != ROOT && names.len() < PATH_MAX as usize / 2 {
            let entry = self.children(folder).find(|&(_, child)| child == ino);
            names.push(entry.map_or(&b"(deleted)"[..], |(name, _)| name));
            (ino, folder) = (folder, self.parent(folder));
        }
        names.reverse();
        [b"/", &names.join(&b'/')[..]].concat()
    }
}

impl Kernel {
    /// The inode that a descriptor has open, or with `AT_FDCWD` the working folder.
    pub fn place_of(&self, fd: i32) -> Result<Option<Place>> {
        if fd == AT_FDCWD {
            return Ok(Some(Place { ino: self.fs.working_folder, folder: ROOT }));
        }
        Ok(match &self.files[self.files.find(fd)?].kind {
            Kind::Inode(open) => Some(open.place()),
            _ => None,
        })
    }

    /// Follows a path, which starts from the folder that `fd` has open unless it is absolute.
    pub fn resolve(&mut self, fd: i32, path: &[u8], follows: bool) -> Result<Lookup> {
        self.refresh_proc(path);
        let start = match path.first() {
            Some(b'/') | None => ROOT,
            Some(_) => self.place_of(fd)?.ok_or(Errno::ENOTDIR)?.ino,
        };
        self.fs.resolve(start, path, follows)
    }

    /// Finds the entry that a call would add, remove or rename. That may be a link or a file, even if
    /// the path ends in a slash.
    pub fn find_entry(&mut self, fd: i32, path: &[u8]) -> Result<Lookup> {
        let len = path.iter().rposition(|&byte| byte != b'/').map_or(path.len(), |last| last + 1);
        Ok(Lookup { ends_in_slash: len < path.len(), ..self.resolve(fd, &path[..len], false)? })
    }

    /// `resolve`, for the path at an address of the program's.
    pub fn look_up(&mut self, fd: i32, address: usize, follows: bool) -> Result<Lookup> {
        self.resolve(fd, self.memory.string(address)?, follows)
    }

    /// The file that the arguments of a call such as `fstatat` name. An `address` of 0 stands for
    /// the descriptor itself. Returns `None` if that has something other than an inode open.
    pub fn find_at(&mut self, fd: i32, address: usize, flags: u32) -> Result<Option<Place>> {
        let is_empty = address == 0 || self.memory.string(address)?.is_empty();
        if is_empty && flags & AT_EMPTY_PATH != 0 {
            return self.place_of(fd);
        }
        self.look_up(fd, address, flags & AT_SYMLINK_NOFOLLOW == 0)?.place().map(Some)
    }
}

#[cfg(test)]
mod tests {
    use super::super::tree::{self, Tree};
    use super::*;

    fn file_system(files: Vec<usize>) -> Option<FileSystem> {
        Tree::parse(bytemuck::cast_slice(files.leak())).map(FileSystem::new)
    }

    #[test]
    fn paths_lead_where_they_do_on_linux() {
        let fs = file_system(tree::tests::example()).unwrap();
        let found = |path: &str| fs.resolve(ROOT, path.as_bytes(), true)?.place();
        for path in ["link", "/bin/sh", "//bin/./../../bin//sh"] {
            assert_eq!(fs.path_of(found(path).unwrap()), b"/bin/sh");
        }
        assert_eq!(found("link/").err(), Some(Errno::ENOTDIR));
        assert_eq!(found("bin/sh/.").err(), Some(Errno::ENOTDIR));
        assert_eq!(found("none/../bin").err(), Some(Errno::ENOENT));
    }

    #[test]
    fn no_damage_to_a_tree_makes_its_reader_panic_or_loop() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut files_read = 0;
        for _ in 0..20_000 {
            let mut files = tree::tests::example();
            let bytes: &mut [u8] = bytemuck::cast_slice_mut(&mut files);
            for _ in 0..rng.usize(1..6) {
                bytes[rng.usize(..bytes.len())] =
                    rng.choice([0, 1, 2, 3, 0x40, 0xa0, 0xff]).unwrap();
            }
            let Some(fs) = file_system(files) else { continue };
            for path in ["link", "bin/sh", "bin/../link/..", "bin/bin/bin"] {
                if let Ok(place) = fs.resolve(ROOT, path.as_bytes(), true).and_then(|it| it.place())
                {
                    assert!(fs.path_of(place).starts_with(b"/"));
                    files_read += usize::from(fs.read(place.ino, 0, &mut [0; 300]) > 0);
                }
            }
        }
        assert!(files_read > 5000);
    }
}
