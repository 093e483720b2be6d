// A Go server for the benchmarks: `app PORT`.
package main

import (
	"fmt"
	"log"
	"net"
	"net/http"
	"os"
	"strconv"
	"strings"
	"sync/atomic"
)

func main() {
	var requests atomic.Int64
	http.HandleFunc("/", func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprintln(w, "hello", requests.Add(1))
	})
	http.HandleFunc("/compute/", func(w http.ResponseWriter, r *http.Request) {
		steps, _ := strconv.Atoi(strings.TrimPrefix(r.URL.Path, "/compute/"))
		value := uint64(1)
		for i := 0; i < steps; i++ {
			value = value * 48271 % 2147483647
		}
		fmt.Fprintln(w, "hello", value)
	})
	listener, err := net.Listen("tcp", ":"+os.Args[1])
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println("listening")
	log.Fatal(http.Serve(listener, nil))
}
