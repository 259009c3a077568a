//! Following names through a file's groups.
//!
//! A group has its links in its header, or in a heap with an index; or, in the first format, in a
//! B-tree over names in a heap.

use std::collections::HashSet;

use rust_hdf5::format::FormatResult;
use rust_hdf5::format::btree_v1::BTreeV1Node;
use rust_hdf5::format::dense_link::read_dense_links;
use rust_hdf5::format::messages::link::{LinkMessage, LinkTarget};
use rust_hdf5::format::messages::link_info::LinkInfoMessage;
use rust_hdf5::format::messages::{MSG_DATA_LAYOUT, MSG_LINK, MSG_LINK_INFO, MSG_SYMBOL_TABLE};

use super::components;
use super::objects::{Fields, Header, Objects, invalid, name_in};

/// As many as libhdf5 follows.
const MAX_SOFT_LINKS: usize = 16;

pub struct Link {
    pub name: String,
    pub target: LinkTarget,
}

/// Where a name leads.
pub enum Place {
    Here {
        header: Header,
        /// Whether the way there has a link that is not a hard one.
        passes_soft_link: bool,
    },
    Elsewhere {
        file: String,
        name: String,
    },
    Nowhere,
}

impl Header {
    pub fn is_dataset(&self) -> bool {
        self.find(MSG_DATA_LAYOUT).is_some()
    }
}

impl Objects {
    /// The links of a group, or only the one that is `wanted`. Any other object has none.
    pub fn links(&self, group: &Header, wanted: Option<&str>) -> FormatResult<Vec<Link>> {
        let mut messages = Vec::new();
        for message in &group.messages {
            match message.kind {
                MSG_SYMBOL_TABLE => return self.old_links(&message.body, wanted),
                MSG_LINK => messages.push(LinkMessage::decode(&message.body, &self.context)?.0),
                MSG_LINK_INFO => {
                    let info = LinkInfoMessage::decode(&message.body, &self.context)?.0;
                    if info.fractal_heap_address < self.file.len() {
                        let links = read_dense_links(&info, &self.context, &mut { self })?;
                        messages.extend(links.whole()?);
                    }
                }
                _ => {}
            }
        }
        let links = messages.into_iter().map(|link| Link { name: link.name, target: link.target });
        Ok(links.filter(|link| wanted.is_none_or(|wanted| wanted == link.name)).collect())
    }

    fn old_links(&self, table: &[u8], wanted: Option<&str>) -> FormatResult<Vec<Link>> {
        let width = self.width();
        let len_width = usize::from(self.context.sizeof_size);
        let mut table = Fields(table);
        let mut nodes = vec![table.number(width)?];
        let heap = self.local_heap(table.number(width)?)?;
        let text = |offset| String::from_utf8_lossy(name_in(&heap, offset)).into_owned();
        let mut seen = HashSet::new();
        let mut links = Vec::new();
        while let Some(node) = nodes.pop() {
            if !seen.insert(node) {
                return invalid("a group's tree runs in a circle");
            }
            let head = self.block(node, 8)?;
            let count = Fields(&Fields(&head).take(8)?[6..]).number(2)? as usize;
            if head.starts_with(b"SNOD") {
                let entry_len = len_width + width + 24;
                let entries = self.block(node + 8, count * entry_len)?;
                for entry in Fields(&entries).take(count * entry_len)?.chunks(entry_len) {
                    let mut entry = Fields(entry);
                    let name = text(entry.number(len_width)?);
                    let address = entry.number(width)?;
                    let is_soft = entry.number(8)? as u32 == 2;
                    let target = if is_soft {
                        LinkTarget::Soft { target: text(entry.number(4)?) }
                    } else {
                        LinkTarget::Hard { address }
                    };
                    if wanted.is_none_or(|wanted| wanted == name) {
                        links.push(Link { name, target });
                    }
                }
                continue;
            }
            let block = self.block(node, 8 + 2 * width + (count + 1) * (width + len_width))?;
            let tree = BTreeV1Node::decode(&block, width, len_width, u16::MAX)?;
            // The key after a child is the last name below it.
            let mut children = tree.keys.iter().skip(1).zip(&tree.children);
            match wanted {
                Some(name) => {
                    let child = children.find(|(key, _)| name.as_bytes() <= name_in(&heap, **key));
                    nodes.extend(child.map(|(_, &child)| child));
                }
                None => nodes.extend(tree.children.iter().rev()),
            }
        }
        Ok(links)
    }

    /// Where `name` leads.
    pub fn find(&self, name: &str) -> FormatResult<Place> {
        let mut ahead: Vec<String> = components(name).rev().map(String::from).collect();
        let mut object = self.header(self.root)?;
        let mut soft_links = 0;
        while let Some(part) = ahead.pop() {
            match self.links(&object, Some(&part))?.pop().map(|link| link.target) {
                Some(LinkTarget::Hard { address }) => object = self.header(address)?,
                Some(LinkTarget::Soft { target }) if soft_links < MAX_SOFT_LINKS => {
                    soft_links += 1;
                    if target.starts_with('/') {
                        object = self.header(self.root)?;
                    }
                    ahead.extend(components(&target).rev().map(String::from));
                }
                Some(LinkTarget::External { file, path }) => {
                    let name = ahead.iter().rev().fold(path, |name, part| format!("{name}/{part}"));
                    return Ok(Place::Elsewhere { file, name });
                }
                _ => return Ok(Place::Nowhere),
            }
        }
        Ok(Place::Here { header: object, passes_soft_link: soft_links > 0 })
    }

    /// The header of the object `name`, which must be in this file.
    pub fn header_named(&self, name: &str) -> FormatResult<Header> {
        match self.find(name)? {
            Place::Here { header, .. } => Ok(header),
            _ => invalid("an object that was just there is missing"),
        }
    }

    /// Calls `visit` with the name and the header of each dataset. One that has several names comes
    /// once, under the first.
    pub fn for_each_dataset(
        &self,
        visit: &mut dyn FnMut(String, Header) -> FormatResult<()>,
    ) -> FormatResult<()> {
        let mut seen = HashSet::new();
        let mut open = vec![(String::new(), self.root)];
        while let Some((name, address)) = open.pop() {
            if !seen.insert(address) {
                continue;
            }
            let header = self.header(address)?;
            if header.is_dataset() {
                visit(name, header)?;
                continue;
            }
            let mut links = self.links(&header, None)?;
            links.sort_unstable_by(|a, b| b.name.cmp(&a.name));
            for link in links {
                if let LinkTarget::Hard { address } = link.target {
                    open.push((format!("{name}/{}", link.name), address));
                }
            }
        }
        Ok(())
    }
}
