# What snapshots do not hold: ignored files, empty folders, $HOME, /tmp, and git's own state, such as a merge.
# The variables and the git wrappers are in snapshots.sh.

# walk PATH...: writes each name to descriptor 3, and prints the files that are not older than $since.
# It uses built-in commands alone, since an image may have no `find`. Caches that refill themselves are passed over.
walk() {
  for path; do
    case $path in
    */__pycache__ | *.pyc | */.pytest_cache | */.mypy_cache | */.ruff_cache | */.hypothesis) continue ;;
    */.cache/pip | */.cache/go-build) continue ;;
    esac
    case $fresh in
    *"$nl$path$nl"*) continue ;;
    *"$nl$path/"*) walk "$path"/* "$path"/.[!.]* "$path"/..?* && continue ;;
    esac
    if [ -L "$path" ]; then
      printf '%s\n' "$path" >&3
      links=$links$path$nl link_count=$((link_count + 1))
      [ $link_count -lt 200 ] || list_links
    elif [ -d "$path" ]; then
      printf '%s/\n' "$path" >&3
      walk "$path"/* "$path"/.[!.]* "$path"/..?*
    elif [ -e "$path" ]; then
      printf '%s\n' "$path" >&3
      [ "$since" -nt "$path" ] || printf '+%s\n' "$path"
    fi
  done
}

# A test of a link's time would follow the link, so its own time goes into the list.
list_links() {
  set -f
  [ -z "$links" ] || stat -c '@%s %y %n' -- $links >>"$own-links" 2>/dev/null
  set +f
  links= link_count=0
}

# Files that a sibling has added since the last snapshot are not in our index yet, but the next snapshot has them.
find_fresh() {
  fresh=$nl
  for file in $(our_git ls-files -z -o --exclude-standard | tr '\0' '\n'); do
    [ "$own.staged" -nt "$folder/$file" ] || fresh=$fresh$folder/$file$nl
  done
}

walk_unrecorded() {
  links= link_count=0
  : >"$own-links"
  set -f
  IFS=$nl
  set -- $(our_git ls-files -z -o --directory | tr '\0' '\n')
  fresh=
  for name; do [ "$own.staged" -nt "$folder/$name" ] || { find_fresh && break; }; done
  set +f
  for name; do walk "$folder/${name%/}"; done
  walk_beside "$HOME"
  walk_beside /tmp
  set -- "$repository"/*
  [ "$view" = . ] || set -- "$@" "$git_folder"/*
  for name; do
    case ${name##*/} in
    objects | refs | logs | index | HEAD | packed-refs | worktrees | commondir | gitdir | locked | *.lock) ;;
    FETCH_HEAD | AUTO_MERGE | COMMIT_EDITMSG) ;;
    *) walk "$name" ;;
    esac
  done
  walk "$repository/logs/HEAD" "$repository/logs/refs/stash"
  list_links
  cat "$own-links" >&3
}

# walk_beside FOLDER: walks what is in a folder, but for the project, which may lie there.
walk_beside() {
  [ "$1" != "$folder" ] || return 0
  for name in "$1"/* "$1"/.[!.]* "$1"/..?*; do
    case $folder/ in "$name"/*) walk_beside "$name" && continue ;; esac
    case ${name#/tmp/} in
    pytest-of-flowcage | hsperfdata_flowcage | node-compile-cache | flowcage-command-*.json) ;;
    *) walk "$name" ;;
    esac
  done
  return 0
}

# scan_unrecorded: prints +PATH for what is new or was written since the last scan, +@SIZE TIME PATH for such a link,
# and -PATH for what is gone.
# A folder's path ends with a slash. The first scan of a disk prints nothing.
scan_unrecorded() {
  since=$own-walked
  [ -f "$since" ] || since=$own-began
  echo >"$own-walking"
  if [ -f "$own.unrecorded" ]; then
    walk_unrecorded 3>"$own-unrecorded"
    plain_git diff --no-index --text -U0 -- "$own.unrecorded" "$own-unrecorded"
  else
    walk_unrecorded 3>"$own-unrecorded" >/dev/null
    # No command runs during a first scan, and the clock may not have moved since the disk was filled.
    echo >"$own-walking"
  fi
  mv -f "$own-unrecorded" "$own.unrecorded" && mv -f "$own-walking" "$own-walked"
}

# Runs git on the whole file system, with a repository that converts nothing.
archive_git() { plain_git -C / --git-dir="$own-archive" --work-tree=/ "$@"; }

new_archive() {
  rm -rf "$own-archive"
  GIT_DEFAULT_HASH=sha1 plain_git init -q --template= --bare "$own-archive"
  mkdir "$own-archive/info"
  echo '* -text -filter -ident !working-tree-encoding' >"$own-archive/info/attributes"
}

# save_unrecorded KEYS, with paths from / as input: prints the id of their tree on a line, and then its pack.
save_unrecorded() {
  set -e
  new_archive
  # git only warns of a path that it will not store, such as one in a .git folder.
  problem=$(archive_git update-index --add --remove -z --stdin 2>&1)
  [ -z "$problem" ]
  if [ -n "$1" ]; then
    # A program that notes a key among its own settings can do so again. No other file may be left out.
    archive_git grep --cached -lzF -e "$1" -- "${HOME#/}/.*" | archive_git update-index --force-remove -z --stdin
    if archive_git grep --cached -qF -e "$1"; then return 1; fi
  fi
  tree=$(archive_git write-tree)
  echo "$tree"
  echo "$tree" | archive_git pack-objects -q --revs --stdout
  rm -rf "$own-archive"
}

# restore_unrecorded TREE FORCE, with its pack as input. Unless FORCE is -f, files that exist stay as they are.
restore_unrecorded() {
  set -e
  new_archive
  archive_git unpack-objects -q
  archive_git read-tree "$1"
  archive_git checkout-index -a -q $2 || [ -z "$2" ]
  rm -rf "$own-archive"
}

still_there() { for path; do [ ! -e "$path" ] || printf '%s\n' "$path"; done; }
remove_paths() { rm -rf -- "$@"; }
make_folders() { mkdir -p -- "$@"; }
