package main

import (
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"runtime"
	"sync/atomic"
)

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

// Sends the body through a proxy of its own, since Go copies from TCP to TCP with splice.
func echo(response http.ResponseWriter, request *http.Request) {
	body := must(io.ReadAll(request.Body))
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	client := must(net.Dial("tcp", listener.Addr().String())).(*net.TCPConn)
	go func() {
		proxy := must(listener.Accept())
		must(io.Copy(proxy, proxy))
		proxy.Close()
	}()
	go func() {
		must(client.Write(body))
		client.CloseWrite()
	}()
	must(io.Copy(response, client))
}

// Collects garbage while a goroutine spins, which only a signal can interrupt.
func collect(response http.ResponseWriter, _ *http.Request) {
	var isDone atomic.Bool
	go func() {
		for !isDone.Load() {
		}
	}()
	runtime.Gosched()
	runtime.GC()
	isDone.Store(true)
	fmt.Fprint(response, "collected")
}

func main() {
	var count atomic.Int64
	http.HandleFunc("/count", func(response http.ResponseWriter, _ *http.Request) {
		fmt.Fprint(response, count.Add(1))
	})
	http.HandleFunc("/echo", echo)
	http.HandleFunc("/collect", collect)
	log.Fatal(http.ListenAndServe(":8000", nil))
}
