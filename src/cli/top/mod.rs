//! `stepkeep top`

mod graphs;
mod plots;
mod screen;

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use ratatui::buffer::Buffer;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyModifiers};
use ratatui::layout::Rect;
use ratatui::widgets::Widget;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use self::screen::Screen;
use super::output::{Code, Output};
use crate::operate::{self, State, Top};
use crate::{Error, Result, root_path};

const REFRESH: Duration = Duration::from_millis(500);
/// A million steps' numbers take seconds to read, so this many times as long passes before the next.
const REST: u32 = 20;
/// The size of the one frame that is printed where there is no terminal.
const PAGE: Rect = Rect::new(0, 0, 100, 30);

#[derive(clap::Args)]
pub(super) struct Args {
    /// The root: the folder that holds the job's checkpoints, or the folder of a group of ranks
    root: PathBuf,
}

pub(super) fn run(Args { root }: &Args, out: &mut Output) -> Result<Code> {
    // Once, so that no warning is written over the screen.
    let given = root_path::parse(root);
    let path = given.check()?;
    let mut top = operate::top(path)?;
    if !out.is_json() && io::stdout().is_terminal() {
        let shown = show(root, path, top);
        // Also after a failure, so that the shell gets its terminal back.
        let restored = ratatui::try_restore();
        shown
            .and(restored)
            .map_err(|cause| Error::system("use the terminal", cause))?;
        return Ok(Code::Fine);
    }
    if top.status.state == State::Running {
        // The run gives its history only once it knows that someone watches.
        std::thread::sleep(2 * REFRESH);
        top = operate::top(path)?;
    }
    out.report(&top, |out| {
        let mut page = Buffer::empty(PAGE);
        Screen {
            root,
            top: &top,
            footer: String::new(),
        }
        .render(PAGE, &mut page);
        for row in page.content.chunks(PAGE.width.into()) {
            out.line(String::from_iter(row.iter().map(|cell| cell.symbol())).trim_end());
        }
    })?;
    Ok(Code::Fine)
}

fn show(root: &Path, path: &Path, mut top: Top) -> io::Result<()> {
    // Not SIGHUP: with the terminal gone, the wait for a key would never return.
    let mut signals = Signals::new([SIGINT, SIGTERM])?;
    let (mut terminal, mut trouble) = (ratatui::try_init()?, None);
    let mut numbers_due = Instant::now();
    while signals.pending().next().is_none() {
        let footer = trouble
            .take()
            .unwrap_or("q quits, and leaves the run alone".into());
        let screen = Screen {
            root,
            top: &top,
            footer,
        };
        terminal.draw(|frame| frame.render_widget(screen, frame.area()))?;
        if event::poll(REFRESH)? && is_quit(&event::read()?) {
            break;
        }
        let began = Instant::now();
        let now = match began >= numbers_due {
            true => operate::top(path).inspect(|_| numbers_due = began + REST * began.elapsed()),
            false => operate::top_without_numbers(path).map(|now| Top {
                numbers: std::mem::take(&mut top.numbers),
                ..now
            }),
        };
        match now {
            Ok(now) => top = now,
            Err(error) => trouble = Some(error.to_string()),
        }
    }
    Ok(())
}

fn is_quit(event: &Event) -> bool {
    event
        .as_key_press_event()
        .is_some_and(|key| match key.code {
            KeyCode::Char('q' | 'Q') | KeyCode::Esc => true,
            KeyCode::Char('c') => key.modifiers.contains(KeyModifiers::CONTROL),
            _ => false,
        })
}
