#!/usr/bin/env bash
# deb.sh BUILD [FOLDER]: packs a built deltad as a Debian package, in FOLDER or else in BUILD, and prints its path.
# It replaces an earlier package there.
set -euo pipefail
umask 022

here=$(dirname "$0")
build=$1 folder=${2:-$1}
work=$(mktemp -d "$(realpath "$folder")/deb.XXXXXX")
trap 'rm -rf "$work"' EXIT
# In a group's shared folder every new folder would inherit this bit, which dpkg-deb refuses.
chmod g-s "$work"
root=$work/debian/deltad
home=$root/usr/lib/deltad

# A digest has no order, so the time goes before it.
id=$("$build/deltad" --version)
id=${id#deltad }
packed=@${SOURCE_DATE_EPOCH:-$(date +%s)}
version=${id%+*}+$(date -u -d "$packed" +%Y%m%d%H%M%S).${id#*+}
# The field must hold an address, and no mail goes to this one.
maintainer="${DEBFULLNAME:-the deltad authors} <${DEBEMAIL:-nobody@deltad.invalid}>"

changelog() {
    printf 'deltad (%s) unstable; urgency=medium\n\n  * Build %s.\n\n -- %s  %s\n' \
        "$version" "$id" "$maintainer" "$(date -uR -d "$packed")"
}

stage() {
    PREFIX=/usr SYSCONFDIR=/etc "$here/../scripts/install.sh" "$build" "$root"
    # postinst makes the configuration. As a conffile, an edited one would stop an unattended upgrade with a question.
    rm -r "${root:?}/etc"
    # A link to this machine's toolkit means nothing on another, and dpkg would unpack a later folder through it.
    [[ ! -L $home/cuda ]] || rm "$home/cuda"
    find "$home" -maxdepth 1 -type f -exec strip --strip-unneeded {} +
    gzip -9n "$root/usr/share/man/man1/deltad.1"
    (
        cd "$root/usr/share/doc/deltad"
        { cat NOTICE && printf '\nThe text of the licence is in /usr/share/common-licenses/Apache-2.0.\n'; } >copyright
        [[ ! -d $home/cuda ]] ||
            printf "\nThe libraries in /usr/lib/deltad/cuda are NVIDIA's, under NVIDIA's own licences.\n" >>copyright
        rm LICENSE
        changelog | gzip -9n >changelog.gz
    )
    install -D -t "$root/DEBIAN" "$here"/debian/{postinst,prerm,postrm}
    [[ ! -f $home/libdeltad-cuda.so ]] ||
        install -D -m 644 "$here/debian/lintian-overrides" "$root/usr/share/lintian/overrides/deltad"
}

# Of the program alone: a distribution's cuBLAS may depend on its driver, so the package only suggests one.
# The installed program will not see this shell's LD_LIBRARY_PATH, where conda has copies that belong to no package.
dependencies() {
    touch "$work/debian/control"
    env -C "$work" -u LD_LIBRARY_PATH dpkg-shlibdeps -O "$home/deltad" 2>"$work/log" | sed 's/^shlibs:Depends=//' ||
        { cat "$work/log" >&2 && return 1; }
}

describe() {
    local major
    echo "Description: inference daemon for Qwen3.5, 3.6 and 3.8"
    echo " It serves hybrid Gated DeltaNet models through OpenAI's and Anthropic's APIs."
    echo " ."
    if [[ ! -f $home/libdeltad-cuda.so ]]; then
        echo " This build has no CUDA back end, and runs on the CPU."
        return
    fi
    major=$(objdump -p "$home/libdeltad-cuda.so" | sed -n 's/ *NEEDED *libcublasLt\.so\.//p')
    echo " A GPU needs NVIDIA's driver for CUDA $major, which this package never installs."
    if [[ -d $home/cuda ]]; then
        echo " NVIDIA's cuBLAS is included, in /usr/lib/deltad/cuda."
    else
        echo " It also needs cuBLAS $major, from an installed CUDA toolkit or a package"
        echo " libcublas-$major-* of NVIDIA's CUDA repository. Several GPUs need libnccl2 too."
        echo "Suggests: libcublas.so.$major | libcublas$major, libnccl2"
    fi
}

stage

architecture=$(dpkg --print-architecture)
# procps has the kill that reloads the service.
depends="$(dependencies), ca-certificates, passwd, procps"
[[ ! -f $home/libdeltad-cuda.so ]] || depends+=", libstdc++6"

cat >"$root/DEBIAN/control" <<EOF
Package: deltad
Version: $version
Architecture: $architecture
Maintainer: $maintainer
Installed-Size: $(du -sk "$root/usr" | cut -f 1)
Depends: $depends
Section: net
Priority: optional
$(describe)
EOF
(cd "$root" && find usr -type f -exec md5sum {} + | sort -k 2 >DEBIAN/md5sums)

package=$folder/deltad_${version}_$architecture.deb
dpkg-deb --root-owner-group -Zgzip -z3 --build "$root" "$work/deltad.deb" >/dev/null
rm -f "$folder"/deltad_*.deb
mv "$work/deltad.deb" "$package"
echo "$package"
