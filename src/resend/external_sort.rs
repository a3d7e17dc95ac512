//! An external merge sort, for more items than fit in memory. Each time the buffer fills, it is
//! sorted and written to a temporary file as a run. The runs are merged while they are read. The
//! file has no name, so it is never left behind.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use borsh::{BorshDeserialize, BorshSerialize};

use crate::model::error::{Error, Result};

const MEMORY_BYTES: usize = 16 << 20;

pub(super) trait Item: Ord + BorshSerialize + BorshDeserialize + Send + 'static {}
impl<T: Ord + BorshSerialize + BorshDeserialize + Send + 'static> Item for T {}

pub(super) struct ExternalSort<T> {
    items: Vec<T>,
    capacity: usize,
    is_descending: bool,
    file: Option<Arc<File>>,
    runs: Vec<Run<T>>,
}

type Run<T> = Box<dyn Iterator<Item = io::Result<T>> + Send>;

impl<T: Item> ExternalSort<T> {
    pub fn ascending() -> Self {
        Self {
            items: Vec::new(),
            capacity: MEMORY_BYTES / size_of::<T>(),
            is_descending: false,
            file: None,
            runs: Vec::new(),
        }
    }

    pub fn descending() -> Self {
        Self { is_descending: true, ..Self::ascending() }
    }

    pub fn push(&mut self, item: T) -> Result<()> {
        if self.items.len() == self.capacity {
            self.spill().map_err(sort_error)?;
        }
        self.items.push(item);
        Ok(())
    }

    fn sort(&mut self) {
        self.items.sort_unstable();
        if self.is_descending {
            self.items.reverse();
        }
    }

    fn spill(&mut self) -> io::Result<()> {
        self.sort();
        let file = self.file.take().map_or_else(|| tempfile::tempfile().map(Arc::new), Ok)?;
        let (at, count) = ((&*file).stream_position()?, self.items.len());
        let mut writer = BufWriter::with_capacity(256 << 10, &*file);
        self.items.drain(..).try_for_each(|item| item.serialize(&mut writer))?;
        writer.into_inner()?;
        let mut reader =
            BufReader::with_capacity(32 << 10, RunReader { file: Arc::clone(&file), at });
        self.runs.push(Box::new((0..count).map(move |_| T::deserialize_reader(&mut reader))));
        self.file = Some(file);
        Ok(())
    }

    pub fn sorted(mut self) -> Result<SortedItems<T>> {
        self.sort();
        self.runs.push(Box::new(self.items.into_iter().map(Ok)));
        let mut sorted = SortedItems {
            heads: BinaryHeap::new(),
            runs: self.runs,
            is_descending: self.is_descending,
        };
        (0..sorted.runs.len()).try_for_each(|run| sorted.advance(run))?;
        Ok(sorted)
    }
}

/// Reads one run. All runs share the file, so each keeps its own offset.
struct RunReader {
    file: Arc<File>,
    at: u64,
}

impl Read for RunReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.file.read_at(buffer, self.at).inspect(|&read| self.at += read as u64)
    }
}

/// A run's next item. The heap pops its greatest element, so an ascending sort reverses the order.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Head<T> {
    Least(Reverse<T>),
    Greatest(T),
}

pub(super) struct SortedItems<T> {
    heads: BinaryHeap<(Head<T>, usize)>,
    runs: Vec<Run<T>>,
    is_descending: bool,
}

impl<T: Item> SortedItems<T> {
    fn advance(&mut self, run: usize) -> Result<()> {
        if let Some(item) = self.runs[run].next().transpose().map_err(sort_error)? {
            let head =
                if self.is_descending { Head::Greatest(item) } else { Head::Least(Reverse(item)) };
            self.heads.push((head, run));
        }
        Ok(())
    }

    pub fn peek(&self) -> Option<&T> {
        self.heads.peek().map(|(Head::Least(Reverse(item)) | Head::Greatest(item), _)| item)
    }

    pub fn next(&mut self) -> Result<Option<T>> {
        let Some((Head::Least(Reverse(item)) | Head::Greatest(item), run)) = self.heads.pop()
        else {
            return Ok(None);
        };
        self.advance(run).map(|()| Some(item))
    }

    pub fn next_if(&mut self, fits: impl FnOnce(&T) -> bool) -> Result<Option<T>> {
        if self.peek().is_some_and(fits) { self.next() } else { Ok(None) }
    }
}

fn sort_error(error: io::Error) -> Error {
    Error::transient(format!("cannot sort in {}: {error}", std::env::temp_dir().display()))
        .next("set TMPDIR to a directory with 250 bytes of room for each event")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_number_of_runs_merges_in_either_direction() {
        let mut random = fastrand::Rng::with_seed(1);
        for (count, is_descending) in (0..60).flat_map(|count| [(count, false), (count, true)]) {
            let mut items: Vec<_> =
                (0..count).map(|_| random.bool().then(|| random.u16(..20))).collect();
            let mut sorter =
                ExternalSort { capacity: 7, is_descending, ..ExternalSort::ascending() };
            items.iter().for_each(|&item| sorter.push(item).unwrap());
            assert!(sorter.items.len() <= 7);
            let mut sorted = sorter.sorted().unwrap();
            items.sort_by(|a, b| if is_descending { b.cmp(a) } else { a.cmp(b) });
            assert_eq!(std::iter::from_fn(|| sorted.next().unwrap()).collect::<Vec<_>>(), items);
        }
    }
}
