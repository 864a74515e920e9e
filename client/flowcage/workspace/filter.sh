# git's filter in a workspace: given JOURNAL clean|smudge PATH, it swaps content that it knows and passes the rest.

journal=$1
known=$(git --git-dir="$journal" hash-object -w --no-filters --stdin) || exit
result=
if [ -f "$journal/swaps/$2-$known" ]; then
  # Files that differ can be the same once cleaned, so the line for this path wins.
  while IFS= read -r line; do
    [ -n "$result" ] && [ "${line#* }" != "$3" ] || result=${line%% *}
  done <"$journal/swaps/$2-$known"
fi
exec git --git-dir="$journal" cat-file blob "${result:-$known}"
