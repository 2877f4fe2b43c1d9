//! Code that is linked or compiled while the program runs.

use std::{
    collections::BTreeMap,
    ffi::{CStr, c_char, c_int, c_void},
    ptr::NonNull,
    sync::Mutex,
};

use super::{
    Handle,
    export::current_call,
    image::{self, LINKED_MODULE},
    journal, lock, modules,
    pointers::{In, Out},
    status::{Result, Status},
};

/// Each link's image so far: the PTX of its inputs, and a final zero.
static LINKS: Mutex<BTreeMap<Handle, String>> = Mutex::new(BTreeMap::new());

fn add(link: Handle, input_type: u32, image: &[u8], subject: &str) -> Result {
    const FATBIN: u32 = 2;
    if input_type > FATBIN {
        return Err(journal::unsupported(format!("{} with an object file, a library or LTO-IR", current_call())));
    }
    let code = modules::code_of(image, &[], subject)?;
    let mut links = lock(&LINKS);
    let linked = links.get_mut(&link).ok_or(Status::InvalidHandle)?;
    code.texts.iter().for_each(|text| linked.insert_str(linked.len() - 1, &format!("{LINKED_MODULE}{text}")));
    Ok(())
}

/// Empties the logs that the options name, and gives the time as zero.
fn answer_options(count: u32, options: In<u32>, values: &Out<usize>) -> Result {
    const WALL_TIME: u32 = 2;
    const LOGS: [u32; 2] = [3, 5];
    for (index, option) in options.slice(count as usize)?.iter().enumerate() {
        // SAFETY: there is a value for each option, and that of a log points to its buffer.
        unsafe {
            if *option == WALL_TIME {
                values.element::<usize>(index).set(0)?;
            } else if LOGS.contains(option) {
                values.element::<In<u8>>(index).get()?.writable().set_if_wanted(0);
            }
        }
    }
    Ok(())
}

export! {
    fn cuLinkCreate_v2(count: u32, options: In<u32>, values: Out<usize>, link: Out<Handle>) {
        answer_options(count, options, &values)?;
        let handle = Handle::new();
        lock(&LINKS).insert(handle, "\0".into());
        link.set(handle)
    }

    fn cuLinkAddData_v2(link: Handle, input_type: u32, data: In<u8>, bytes: usize) {
        const PTX: u32 = 1;
        let image = if input_type == PTX { data.slice(bytes)?.to_vec() } else { image::bytes_at(data)? };
        add(link, input_type, &image, "a linked module")
    }

    fn cuLinkAddFile_v2(link: Handle, input_type: u32, path: In<u8>) {
        let (image, name) = modules::read_file(path)?;
        add(link, input_type, &image, &name)
    }

    fn cuLinkComplete(link: Handle, image: Out<*const u8>, bytes: Out<usize>) {
        let links = lock(&LINKS);
        let linked = links.get(&link).ok_or(Status::InvalidHandle)?;
        bytes.set_if_wanted(linked.len());
        image.set(linked.as_ptr())
    }

    fn cuLinkDestroy(link: Handle) {
        lock(&LINKS).remove(&link).map(drop).ok_or(Status::InvalidHandle)
    }
}

type Compile = extern "C" fn(*mut c_void, c_int, *const *const c_char) -> u32;

fn real_compile() -> Option<Compile> {
    // SAFETY: with RTLD_NOLOAD, nothing is loaded. The function has this signature.
    [c"libnvrtc.so.13", c"libnvrtc.so.12"].into_iter().find_map(|soname| unsafe {
        let library = NonNull::new(libc::dlopen(soname.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD))?;
        let function = NonNull::new(libc::dlsym(library.as_ptr(), c"nvrtcCompileProgram".as_ptr()))?;
        Some(std::mem::transmute::<NonNull<c_void>, Compile>(function))
    })
}

/// NVRTC's own, with the flag that keeps the source lines, and the PTX in machine code.
#[unsafe(no_mangle)]
extern "C" fn nvrtcCompileProgram(program: *mut c_void, count: c_int, options: In<In<u8>>) -> u32 {
    const INVALID_INPUT: u32 = 3;
    const INTERNAL_ERROR: u32 = 11;
    const WITH_LINES: [&CStr; 4] = [c"-lineinfo", c"--generate-line-info", c"-G", c"--device-debug"];
    let Some(compile) = real_compile() else { return INTERNAL_ERROR };
    let Some(given) = usize::try_from(count).ok().and_then(|count| options.slice(count).ok()) else {
        return INVALID_INPUT;
    };
    let has_lines = given.iter().any(|option| option.c_string().is_ok_and(|option| WITH_LINES.contains(&option)));
    let added = (!has_lines).then_some(WITH_LINES[0].as_ptr());
    let all: Vec<*const c_char> = given.iter().map(|option| option.address() as _).chain(added).collect();
    compile(program, all.len() as c_int, all.as_ptr())
}
